#include "worker/train/checkpoints/training_settings.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>

#include <fmt/format.h>

#include "runtime/base/text.h"
#include "runtime/config/hyperparameters.h"
#include "runtime/config/keys.h"
#include "runtime/config/source.h"

namespace shardrun::worker {
namespace {

// These names are in checkpoints, so they must not change.
constexpr std::string_view kSettingPrefix = "setting.";
constexpr const char* kGlobalBatch = "global_batch";

/// How the keys begin that place the work, or that are compared by what they resolve to. Any other counts, so
/// a new key is safe by default.
constexpr std::array<std::string_view, 17> kLeftOut{"optim",
                                                    "tf32",
                                                    "zero_stage",
                                                    "offload_",
                                                    "nvme_path",
                                                    "fsdp",
                                                    "sharded_ddp",
                                                    "deepspeed",
                                                    "accelerate_config",
                                                    "accelerator_config",
                                                    "per_device_",
                                                    "gradient_accumulation_steps",
                                                    "global_batch_size",
                                                    "bf16",
                                                    "fp16",
                                                    "full_determinism",
                                                    "max_skipped_steps"};
/// The exceptions to those, and to the keys of the model and the data.
constexpr std::array<std::string_view, 9> kLeftIn{"optim_args.",
                                                  "deepspeed.optimizer.",
                                                  "deepspeed.scheduler.",
                                                  "deepspeed.gradient_clipping",
                                                  "accelerate_config.deepspeed_config.gradient_clipping",
                                                  "freeze_parameters",
                                                  "mlm_probability",
                                                  "seed",
                                                  "data_seed"};

/// The model and the rows are compared by content, so that they may move.
config::KeyTable keys_compared_otherwise() {
  config::KeyTable table;
  for (const auto add :
       {config::add_model_keys, config::add_data_keys, config::add_launch_keys, config::add_output_keys}) {
    add(table);
  }
  return table;
}

std::map<std::string, std::string> written_values(const config::JobSource& source) {
  const config::Settings settings = config::unpack(source);
  const config::KeyTable others = keys_compared_otherwise();
  std::map<std::string, std::string> values;
  for (const config::Key& key : config::key_table().keys()) {
    const auto begins = [&](std::string_view prefix) { return key.name.starts_with(prefix); };
    const bool left_out = others.find(key.name) != nullptr || std::ranges::any_of(kLeftOut, begins);
    const bool has_members =
        key.type.shape == config::Shape::kBlock || key.type.shape == config::Shape::kDocument;
    if (has_members || (left_out && std::ranges::none_of(kLeftIn, begins))) continue;
    for (const std::string& name : {key.name, key.name + "[0]", key.name + "[1]"}) {
      const config::Entry* entry = settings.find(name);
      if (entry != nullptr && entry->value != key.fallback) values[name] = entry->value;
    }
  }
  return values;
}

std::string value_in(const std::map<std::string, std::string>& values, const std::string& name) {
  if (const auto found = values.find(name); found != values.end()) return found->second;
  const config::Key* key = config::key_table().find(name);
  return key != nullptr && !key->fallback.empty() ? std::string(key->fallback) : "unset";
}

}  // namespace

RunFacts facts_under(const RunFacts& facts, std::string_view prefix) {
  RunFacts found;
  for (const auto& [name, value] : facts) {
    if (name.starts_with(prefix)) found[name.substr(prefix.size())] = value;
  }
  return found;
}

std::string optimizer_name(const config::Job& job) {
  return lower_case(config::optimizer_of(job.engine.optimizer.kind).name);
}

TrainingSettings::TrainingSettings(const config::JobSource& source, const config::Job& job, int world_size)
    : values_(written_values(source)) {
  values_["optimizer"] = optimizer_name(job);
  values_["precision"] = std::array{"fp32", "bf16", "fp16"}.at(static_cast<int>(job.engine.precision));
  config::Settings settings = config::unpack(source);
  for (const char* key : {"global_batch_size", "deepspeed.train_batch_size"}) {
    if (!settings.has(key)) continue;
    global_batch_ = settings.integer(key);
    written_batch_ = fmt::format("{} in all", global_batch_);
    return;
  }
  const std::int64_t rank_batch = config::resolve(source, {.world_size = 1}).batch.global;
  global_batch_ = rank_batch * world_size;
  written_batch_ = fmt::format("{} for each rank", rank_batch);
}

void TrainingSettings::add_to(RunFacts& facts, std::int64_t global_batch) const {
  for (const auto& [name, value] : values_) facts[std::string(kSettingPrefix) + name] = value;
  facts[kGlobalBatch] = std::to_string(global_batch);
  facts[kWrittenBatch] = written_batch_;
}

bool TrainingSettings::are_in(const RunFacts& facts) { return facts.contains(kGlobalBatch); }

std::vector<std::string> TrainingSettings::changes_from(const RunFacts& earlier, Length length) const {
  if (!are_in(earlier)) return {};
  const RunFacts before = facts_under(earlier, kSettingPrefix);
  std::set<std::string> names;
  for (const auto& [name, value] : before) names.insert(name);
  for (const auto& [name, value] : values_) names.insert(name);
  if (length == Length::kIgnored) {
    for (const char* name : {"max_steps", "num_train_epochs"}) names.erase(name);
  }

  std::vector<std::string> changes;
  for (const std::string& name : names) {
    const std::string was = value_in(before, name);
    const std::string is = value_in(values_, name);
    if (was != is) changes.push_back(fmt::format("{} was {} and is now {}", name, was, is));
  }
  if (earlier.at(kGlobalBatch) != std::to_string(global_batch_) &&
      value_in(earlier, kWrittenBatch) != written_batch_) {
    changes.push_back(fmt::format("the global batch was {} and the settings now give {}",
                                  earlier.at(kGlobalBatch), global_batch_));
  }
  return changes;
}

}  // namespace shardrun::worker
