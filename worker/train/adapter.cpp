#include "worker/train/adapter.h"

#include <algorithm>
#include <set>
#include <utility>

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/models/lora_modules.h"
#include "worker/train/stored_adapter.h"
#include "worker/train/workload.h"

namespace shardrun::worker {
namespace {

using Names = std::vector<std::string>;

Names all_names(const models::Parameter& parameter) {
  Names names{parameter.name};
  names.insert(names.end(), parameter.origin.tied_names.begin(), parameter.origin.tied_names.end());
  return names;
}

void refuse_overwriting_inputs(const Workload& run) {
  if (run.job.data.train_file.empty()) return;
  const std::filesystem::path& output = run.job.output_dir;
  if (checkpoint::same_folder(run.weights_folder, output)) {
    throw InputError("output_dir is {}, and the adapter would replace its own base there; use another folder",
                     output.string());
  }
  const auto& start = run.adapter->start;
  if (start && checkpoint::same_folder(start->file().path().parent_path(), output)) {
    throw InputError("output_dir is {}, which holds the adapter that the job starts from; use another folder",
                     output.string());
  }
}

/// Pairs the stored adapter's tensors with the model's parameters.
std::map<std::string, std::string> match_stored(const Workload& run, const StoredAdapter& stored) {
  const std::string file = stored.file().path();
  std::map<std::string, std::string> unused = stored.names();
  std::map<std::string, std::string> given;
  for (const models::Parameter& parameter : run.model->parameters()) {
    const std::vector<std::int64_t> shape = parameter.tensor.sizes().vec();
    const bool is_factor = models::adapted_module(parameter.name).has_value();
    for (const std::string& name : all_names(parameter)) {
      const auto entry = unused.extract(name);
      if (!entry) continue;
      const std::vector<std::int64_t>& stored_shape = stored.file().tensors().at(entry.mapped()).shape;
      if (stored_shape == shape) {
        given.emplace(parameter.name, entry.mapped());
      } else if (is_factor || !run.job.model.ignore_mismatched_sizes) {
        throw InputError("{} has shape {} in {}, but the model needs {}; {}", name, stored_shape, file, shape,
                         is_factor ? "check the adapter's base and its r"
                                   : "correct the labels, or set ignore_mismatched_sizes to train it anew");
      }
    }
    if (is_factor && !given.contains(parameter.name)) throw InputError("{} lacks {}", file, parameter.name);
  }
  // What is left of these are buffers, which a module that trains whole is saved with.
  for (const ParameterShape& tensor : run.shapes()) unused.erase(tensor.name);
  if (unused.empty()) return given;
  throw InputError("{} has {}, which this model lacks; check the task, and the adapter's base", file,
                   unused.begin()->first);
}

/// The modules whose frozen parameters would start from scratch, or have grown. None lies inside another.
Names new_modules(const Workload& run, const models::StoredNames& stored) {
  std::set<std::string> owners;
  for (const models::Parameter& parameter : run.model->parameters()) {
    if (parameter.tensor.requires_grad() || models::adapted_module(parameter.name) ||
        stored.contains(parameter.name) || run.adapter->given.contains(parameter.name))
      continue;
    for (const std::string& name : all_names(parameter)) owners.insert(models::parent_of(name));
  }
  Names found;
  const Names saved = saved_modules(run);
  for (const std::string& module : owners) {
    if (!module.empty() && !models::is_within(module, saved) && !models::is_within(module, found))
      found.push_back(module);
  }
  return found;
}

/// PEFT passes over a name that matches nothing, so that one list serves many models.
void note_idle_names(Workload& run) {
  const config::LoraConfig& lora = *run.job.model.lora;
  const auto note = [&](const char* key, Names names, const auto& matches) {
    std::erase_if(names, matches);
    if (!names.empty())
      run.job.notes.push_back(
          fmt::format("{} has names without effect in this model: {}", key, some_of(names)));
  };
  const Names adapted = adapted_modules(run);
  // PEFT takes the old names of experts' layers for those of the fused parameters.
  const bool renames = run.hosted && !run.hosted_model()->adapted_parameters().at("edits").empty();
  note("lora_target_modules", renames || models::has_target_pattern(lora) ? Names() : lora.target_modules,
       [&](const std::string& ending) {
         return std::ranges::any_of(adapted,
                                    [&](const std::string& name) { return models::ends_in(name, ending); });
       });
  note("lora_modules_to_save", run.adapter->start ? Names() : lora.modules_to_save,
       [&](const std::string& ending) {
         return std::ranges::any_of(run.model->parameters(), [&](const models::Parameter& parameter) {
           return models::is_within(models::parent_of(parameter.name), {ending});
         });
       });
}

template <typename Narrow>
void round_to(std::span<float> values) {
  for (float& value : values) value = static_cast<float>(Narrow(value));
}

}  // namespace

std::optional<Adapter> open_adapter(config::Job& job, const ModelFiles& files) {
  if (!job.model.lora && files.adapter.empty()) return std::nullopt;
  if (!files.graph.empty()) {
    throw InputError("an ONNX graph cannot take an adapter; use the model that {} was exported from",
                     files.graph.string());
  }
  if (files.adapter.empty()) return Adapter();
  const auto start = std::make_shared<const StoredAdapter>(files.adapter);
  job.model.lora = start->settings_for(job);
  job.model = base_of_adapter(job.model, files.adapter);
  return Adapter{.start = start};
}

void settle_adapter(Workload& run, c10::Device device, bool downloaded) {
  const bool has_weights = downloaded || std::filesystem::is_directory(run.job.model.name_or_path);
  Adapter& adapter = *run.adapter;
  refuse_overwriting_inputs(run);
  note_idle_names(run);
  if (adapter.start) {
    adapter.given = match_stored(run, *adapter.start);
    run.job.notes.push_back(
        fmt::format("the model is an adapter on {}, which stays frozen", run.job.model.name_or_path));
  }
  if (has_weights && checkpoint::ModelWeights::exist(run.weights_folder)) {
    adapter.in_base = run.stored_names();
    if (const Names added = new_modules(run, adapter.in_base); !added.empty()) {
      run.job.notes.push_back(
          "these modules are new or have grown, so they train whole and are saved in the adapter: " +
          some_of(added));
      Names& saved = run.job.model.lora->modules_to_save;
      saved.insert(saved.end(), added.begin(), added.end());
      run.model = run.build_model(device, run.job.model.gradient_checkpointing);
      if (adapter.start) adapter.given = match_stored(run, *adapter.start);
      adapter.in_base = run.stored_names();
    }
    std::erase_if(adapter.in_base, [](const auto& entry) { return entry.second.empty(); });
  } else {
    if (has_weights) {
      run.job.notes.emplace_back(
          "the base has no weights, so it is random and frozen; only `shardrun export --merge` gives a "
          "model");
    }
    // A plan counts the base as it will be once it has been downloaded.
    for (const models::Parameter& parameter : run.model->parameters()) {
      if (!has_weights && !models::adapted_module(parameter.name)) adapter.in_base[parameter.name];
    }
  }
  const Names saved = saved_modules(run);
  for (const models::Parameter& parameter : run.model->parameters()) {
    if (parameter.tensor.requires_grad() || adapter.given.contains(parameter.name) ||
        models::is_within(models::parent_of(parameter.name), saved))
      adapter.in_base.erase(parameter.name);
  }
  run.job.notes.push_back(fmt::format("{} parameters train, with LoRA of rank {} on {} modules",
                                      format_count(run.parameter_numel(/*trained_only=*/true)),
                                      run.job.model.lora->rank, adapted_modules(run).size()));
}

Names saved_modules(const Workload& run) { return models::saved_modules(*run.job.model.lora, run.data.task); }

Names adapted_modules(const Workload& run) {
  Names modules;
  std::set<std::string> seen;
  for (const models::Parameter& parameter : run.model->parameters()) {
    const auto module = models::adapted_module(parameter.name);
    if (module && seen.insert(*module).second) modules.push_back(*module);
  }
  return modules;
}

std::set<std::string> given_by_adapter(const Workload& run) {
  std::set<std::string> names;
  if (!run.adapter) return names;
  for (const auto& [name, stored] : run.adapter->given) names.insert(name);
  return names;
}

StateReader with_stored_adapter(const Workload& run, StateReader base) {
  if (!run.adapter || !run.adapter->start) return base;
  return [start = run.adapter->start, given = run.adapter->given, base = std::move(base)](
             const StateRange& range, std::span<float> out) {
    const auto found = given.find(range.parameter);
    found == given.end() ? base(range, out) : start->file().read(found->second, range.begin, out);
  };
}

StateReader with_rounded_base(const Workload& run, StateReader read) {
  const config::Precision precision = run.job.engine.precision;
  if (!run.adapter || precision == config::Precision::kFp32) return read;
  return [&run, precision, read = std::move(read)](const StateRange& range, std::span<float> out) {
    read(range, out);
    if (!stays_in_base(run, range.parameter)) return;
    precision == config::Precision::kBf16 ? round_to<c10::BFloat16>(out) : round_to<c10::Half>(out);
  };
}

bool stays_in_base(const Workload& run, const std::string& parameter) {
  return run.adapter && run.adapter->in_base.contains(parameter);
}

std::vector<ParameterShape> saved_shapes(const Workload& run) {
  std::vector<ParameterShape> shapes = run.shapes();
  std::erase_if(shapes, [&](const ParameterShape& one) { return stays_in_base(run, one.name); });
  return shapes;
}

}  // namespace shardrun::worker
