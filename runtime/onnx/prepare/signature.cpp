#include "runtime/onnx/prepare/signature.h"

#include <algorithm>

#include <fmt/ranges.h>

#include "runtime/base/error.h"
#include "runtime/onnx/prepare/clues.h"

namespace shardrun::onnx {
namespace {

/// An input of no stated shape may have any.
bool has_rank(const ValueInfo& info, std::size_t rank) { return !info.shape || info.shape->size() == rank; }

std::int64_t size_of(const ValueInfo& info, std::size_t axis) {
  return info.shape && axis < info.shape->size() ? (*info.shape)[axis].size.value_or(0) : 0;
}

bool is_integer(const ValueInfo& info) {
  return info.type == DataType::kInt64 || info.type == DataType::kInt32;
}

std::optional<Feed> feed_by_name(const ValueInfo& info) {
  const auto says = [&](std::string_view word) { return mentions(info.name, word); };
  if (info.name == "use_cache_branch") return Feed::kFalse;
  if (info.name.starts_with("past") && info.shape && float_type(info.type)) return Feed::kEmptyCache;
  if (says("len") && is_integer(info) && has_rank(info, 1)) return Feed::kLengths;
  if (!has_rank(info, 2)) return std::nullopt;
  // A "padding mask" marks the padding in some libraries, and the real tokens in others.
  if (says("mask") && !says("pad")) return Feed::kMask;
  if (!is_integer(info)) return std::nullopt;
  if (says("type") || says("segment")) return Feed::kTypes;
  if (says("position")) return Feed::kPositions;
  return info.name == "input_ids" ? std::optional(Feed::kIds) : std::nullopt;
}

std::optional<Feed> feed_by_type(const ValueInfo& info) {
  if (mentions(info.name, "mask") || mentions(info.name, "label")) return std::nullopt;
  if (is_integer(info) && has_rank(info, 2)) return Feed::kIds;
  if (float_type(info.type) && (has_rank(info, 3) || has_rank(info, 2))) return Feed::kFeatures;
  return std::nullopt;
}

[[noreturn]] void refuse_inputs(const std::vector<std::string>& unknown) {
  throw InputError(
      "{}. A graph takes [batch, length] integers named input_ids or [batch, length, features] floats, and "
      "may also take attention_mask, token_type_ids, position_ids and lengths; give such input_names when "
      "you export it",
      unknown.empty() ? "its output depends on no tokens or features"
                      : fmt::format("the data has nothing for its input {}", fmt::join(unknown, ", ")));
}

/// The one integer that the ids are compared with, as models do to find their padding.
std::optional<std::int64_t> compared_id(const ValueInfo& ids, const FlatGraph& flat, const Wiring& wiring) {
  for (const Wiring::Use& use : wiring.final_uses(ids.name)) {
    if (use.node->op != "Equal" || use.node->inputs.size() != 2) continue;
    const auto other = flat.stored.find(use.node->inputs[1 - use.input]);
    if (other == flat.stored.end() || other->second->numel() != 1 || float_type(other->second->type))
      continue;
    std::int64_t id = 0;
    other->second->read_bytes(0, std::as_writable_bytes(std::span(&id, 1)).first(other->second->bytes()));
    return id;
  }
  return std::nullopt;
}

}  // namespace

const ValueInfo* Signature::find(Feed feed) const {
  const auto found = std::ranges::find(inputs, feed, &Input::feed);
  return found == inputs.end() ? nullptr : &found->info;
}

const ValueInfo& Signature::main() const {
  return *find(find(Feed::kIds) != nullptr ? Feed::kIds : Feed::kFeatures);
}

const ValueInfo& main_output(const Graph& graph) {
  auto found =
      std::ranges::find_if(graph.outputs, [](const ValueInfo& one) { return mentions(one.name, "logit"); });
  if (found != graph.outputs.end()) return *found;
  found = std::ranges::find_if(graph.outputs, [](const ValueInfo& one) {
    return float_type(one.type) && !(one.shape && one.shape->empty());
  });
  return found != graph.outputs.end() ? *found : graph.outputs.front();
}

Signature signature_of(const Graph& graph, const FlatGraph& flat) {
  Signature signature;
  std::vector<const ValueInfo*> unnamed;
  for (const ValueInfo& info : graph.inputs) {
    const bool used = std::ranges::count(flat.inputs, info.name) > 0;
    const std::optional<Feed> feed = feed_by_name(info);
    // A pooled head needs the mask even if the body does not.
    if (feed && (used || feed == Feed::kMask) &&
        (feed == Feed::kEmptyCache || signature.find(*feed) == nullptr)) {
      signature.inputs.push_back({*feed, info});
    } else if (used) {
      unnamed.push_back(&info);
    }
  }
  const auto has_main = [&] {
    return signature.find(Feed::kIds) != nullptr || signature.find(Feed::kFeatures) != nullptr;
  };
  std::vector<std::string> unknown;
  for (const ValueInfo* info : unnamed) {
    if (const std::optional<Feed> feed = feed_by_type(*info); feed && !has_main()) {
      signature.inputs.push_back({*feed, *info});
    } else {
      unknown.push_back(fmt::format("{:?}", info->name));
    }
  }
  if (!unknown.empty() || !has_main()) refuse_inputs(unknown);

  const ValueInfo& main = signature.main();
  if (main.shape && mentions((*main.shape)[1].name, "batch") && !mentions((*main.shape)[0].name, "batch")) {
    throw InputError("its input {:?} has the batch on its second axis; export it with the batch first",
                     main.name);
  }
  const bool one_vector = float_type(main.type) && main.shape && main.shape->size() == 2;
  signature.fixed_rows = size_of(main, 0);
  signature.fixed_length = one_vector ? 1 : size_of(main, 1);
  return signature;
}

TensorPtr embedding_for(const ValueInfo* input, const FlatGraph& flat, const Wiring& wiring) {
  if (input == nullptr) return nullptr;
  for (const Wiring::Use& use : wiring.final_uses(input->name)) {
    if (use.node->op != "Gather" || use.input != 1 || use.node->integer("axis", 0) != 0) continue;
    const auto embedding = flat.stored.find(use.node->inputs[0]);
    if (embedding != flat.stored.end() && embedding->second->shape.size() == 2) return embedding->second;
  }
  return nullptr;
}

data::ModelFacts facts_of(const Signature& signature, const FlatGraph& flat) {
  const Wiring wiring(flat.nodes);
  const auto rows_for = [&](Feed feed, std::int64_t unknown) {
    const TensorPtr embedding = embedding_for(signature.find(feed), flat, wiring);
    return embedding ? embedding->shape[0] : unknown;
  };
  data::ModelFacts facts{
      .vocab_size = rows_for(Feed::kIds, 0),
      .max_positions = rows_for(Feed::kPositions, signature.fixed_length),
      .type_vocab_size = rows_for(Feed::kTypes, signature.find(Feed::kTypes) != nullptr ? 2 : 0),
      .fixed_length = signature.fixed_length};
  for (const std::string& name : flat.initializers) {
    const Shape& shape = flat.stored.at(name)->shape;
    const bool of_positions = name.ends_with("position_embeddings.weight") || name.ends_with("wpe.weight");
    if (of_positions && shape.size() == 2 && facts.max_positions == 0) facts.max_positions = shape[0];
  }
  const ValueInfo& main = signature.main();
  if (float_type(main.type)) {
    const std::int64_t width = main.shape ? size_of(main, main.shape->size() - 1) : 0;
    if (width == 0) throw InputError("its input {:?} does not state its number of features", main.name);
    facts.features = width;
    facts.features_name = main.name;
  } else {
    facts.pad_token_id = compared_id(main, flat, wiring);
  }
  return facts;
}

}  // namespace shardrun::onnx
