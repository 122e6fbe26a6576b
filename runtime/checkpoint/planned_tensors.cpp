#include "runtime/checkpoint/planned_tensors.h"

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/checkpoint/checksum.h"

namespace shardrun::checkpoint {
namespace {

constexpr const char* kNameTheBase =
    "Name the model that the adapter was trained on with --base_model_name_or_path";

ParameterShape planned_shape(const nlohmann::json& entry) {
  return {entry.at("name"), entry.at("shape").get<std::vector<std::int64_t>>()};
}

/// The pieces of a tensor that the model keeps fused, such as its experts, follow each other in it.
bool pieces_fit(const std::vector<const TensorInfo*>& pieces, const ParameterShape& whole) {
  if (pieces.size() == 1) return pieces[0]->shape == whole.shape;
  return !whole.shape.empty() && std::ranges::all_of(pieces, [&](const TensorInfo* piece) {
    return piece->numel * std::ssize(pieces) == whole.numel() && !piece->shape.empty() &&
           piece->shape.back() == whole.shape.back();
  });
}

}  // namespace

std::string unwrapped_name(const std::string& name) {
  std::string dotted = '.' + name;
  for (const std::string_view part : {"._orig_mod.", "._checkpoint_wrapped_module."}) {
    for (auto at = dotted.find(part); at != std::string::npos; at = dotted.find(part))
      dotted.erase(at, part.size() - 1);
  }
  return dotted.substr(1);
}

std::int64_t checksum_of_values(const LazyTensor& tensor) {
  constexpr std::int64_t kBlockNumel = 1 << 20;
  const std::int64_t numel = tensor.parameter.numel();
  Checksum checksum;
  std::vector<float> block;
  for (std::int64_t begin = 0; begin < numel; begin += kBlockNumel) {
    block.resize(std::min(kBlockNumel, numel - begin));
    tensor.read(begin, block);
    checksum.add(std::as_bytes(std::span(block)));
  }
  return static_cast<std::int64_t>(std::stoull(checksum.text(), nullptr, 16) >> 1);
}

PlannedTensors::PlannedTensors(SavedState checkpoint, FindBase find_base)
    : checkpoint_(std::move(checkpoint)), find_base_(std::move(find_base)) {
  const Manifest& manifest = checkpoint_.manifest;
  for (const TensorRecord& record : manifest.tensors)
    records_[unwrapped_name(record.parameter.name)] = &record;
  if (std::ranges::count(manifest.files, kComputedTensorsFile, &FileRecord::name) > 0)
    computed_.emplace(checkpoint_.folder / kComputedTensorsFile);
}

bool PlannedTensors::was_trained(const nlohmann::json& entry) const {
  const auto found = records_.find(unwrapped_name(entry.at("source")));
  return found != records_.end() && found->second->updates > 0;
}

LazyTensor PlannedTensors::stored(const std::string& name) const {
  if (const auto found = records_.find(unwrapped_name(name)); found != records_.end()) {
    const ParameterShape& parameter = found->second->parameter;
    return {parameter, [this, &parameter](std::int64_t begin, std::span<float> out) {
              checkpoint_.read({parameter.name, kMasterSlot, begin, std::ssize(out)}, out);
            }};
  }
  if (computed_ && computed_->tensors().contains(name)) {
    return {ParameterShape{name, computed_->tensors().at(name).shape},
            std::bind_front(&TensorFile::read, &*computed_, name)};
  }
  if (!checkpoint_.manifest.values.contains(kWithoutFrozenValue)) {
    throw InputError("the checkpoint lacks {}, which the model gained after initialize", name);
  }
  throw InputError(
      "the checkpoint was saved with exclude_frozen_parameters, so it lacks {}, and no base model can supply "
      "that. Load it into the model, and save again without exclude_frozen_parameters",
      name);
}

LazyTensor PlannedTensors::from_base(const ParameterShape& wanted, const nlohmann::json& entry) {
  if (!base_) base_.emplace(base_folder_ = find_base_());
  std::string problem = "lacks it";
  for (const std::vector<std::string> names : entry.at("base")) {
    std::vector<const TensorInfo*> pieces;
    for (const std::string& name : names) {
      if (base_->tensors().contains(name)) pieces.push_back(&base_->tensors().at(name));
    }
    if (pieces.empty() || pieces.size() < names.size()) continue;
    if (!pieces_fit(pieces, wanted)) {
      problem = fmt::format("has the shape [{}] for {}", fmt::join(pieces[0]->shape, ", "), names[0]);
      continue;
    }
    return {wanted, [this, names, each = pieces[0]->numel](std::int64_t begin, std::span<float> out) {
              for (std::int64_t count = 0; !out.empty(); begin += count, out = out.subspan(count)) {
                count = std::min<std::int64_t>(each - begin % each, std::ssize(out));
                base_->read(names[begin / each], begin % each, out.first(count));
              }
            }};
  }
  if (entry.contains("checksum")) {
    throw InputError("the merge needs {} of shape [{}], and the base model in {} {}. {}", wanted.name,
                     fmt::join(wanted.shape, ", "), base_folder_.string(), problem, kNameTheBase);
  }
  throw InputError(
      "the checkpoint was saved with exclude_frozen_parameters, so it lacks {} of shape [{}], and the base "
      "model in {} {}. Name the right one with --base_model_name_or_path, or load the checkpoint into the "
      "model and save again without exclude_frozen_parameters",
      wanted.name, fmt::join(wanted.shape, ", "), base_folder_.string(), problem);
}

LazyTensor PlannedTensors::source(const nlohmann::json& entry) {
  const ParameterShape wanted = planned_shape(entry);
  const auto record = records_.find(unwrapped_name(entry.at("source")));
  if (record == records_.end() && entry.contains("base") &&
      checkpoint_.manifest.values.contains(kWithoutFrozenValue))
    return from_base(wanted, entry);
  LazyTensor tensor = stored(entry.at("source"));
  if (tensor.parameter.shape != wanted.shape) {
    throw InputError("the checkpoint has the shape [{}] for {}, and the model [{}]",
                     fmt::join(tensor.parameter.shape, ", "), wanted.name, fmt::join(wanted.shape, ", "));
  }
  if (entry.value("integer", false) && record != records_.end() && record->second->slots.size() > 1) {
    throw InputError("{} holds integers above 2^24, which an export cannot keep", wanted.name);
  }
  return tensor;
}

ParameterShape PlannedTensors::check(const nlohmann::json& entry) {
  const LazyTensor tensor = source(entry);
  if (entry.contains("checksum") && entry.at("checksum") != checksum_of_values(tensor)) {
    throw InputError("{} has other values in {} than it had in training. {}", tensor.parameter.name,
                     base_folder_.string(), kNameTheBase);
  }
  for (const nlohmann::json& edit : entry.value("edits", nlohmann::json::array())) {
    for (const std::string name : edit.at("tensors")) stored(name);
  }
  return planned_shape(entry);
}

LazyTensor PlannedTensors::open(const nlohmann::json& entry) {
  const LazyTensor original = source(entry);
  LazyTensor weight = original;
  for (const nlohmann::json& edit : entry.value("edits", nlohmann::json::array())) {
    const auto operand = [&](int index) { return stored(edit.at("tensors").at(index)); };
    const auto lora = [&] {
      return Lora{operand(0), operand(1), edit.at("scale"), edit.at("transposed"), edit.value("experts", 1)};
    };
    const std::string kind = edit.at("kind");
    if (kind == "lora") {
      weight = add_lora(std::move(weight), lora());
    } else if (kind == "dora") {
      weight = add_dora(std::move(weight), original, lora(), operand(2));
    } else if (kind == "add") {
      weight = add_scaled(std::move(weight), operand(0), edit.at("scale"));
    } else if (kind == "multiply") {
      weight = multiply(std::move(weight), operand(0), edit.at("by_column"));
    } else if (kind == "replace_rows") {
      weight = replace_rows(std::move(weight), edit.at("rows"), operand(0));
    } else {
      throw InputError("merging {} needs the step '{}' of a later shardrun", original.parameter.name, kind);
    }
  }
  return weight;
}

}  // namespace shardrun::checkpoint
