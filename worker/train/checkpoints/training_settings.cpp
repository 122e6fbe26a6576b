#include "worker/train/checkpoints/training_settings.h"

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

/// Those of the compared keys that are not at their defaults.
std::map<std::string, std::string> written_values(const config::JobSource& source) {
  const config::Settings settings = config::unpack(source);
  std::map<std::string, std::string> values;
  for (const config::Key& key : config::key_table().keys()) {
    if (key.rerun == config::Rerun::kSkips || key.has_members()) continue;
    for (const std::string& name : {key.name, key.name + "[0]", key.name + "[1]"}) {
      const config::Entry* entry = settings.find(name);
      if (entry != nullptr && entry->value != key.fallback) values[name] = entry->value;
    }
  }
  return values;
}

std::string value_in(const std::map<std::string, std::string>& values, const std::string& name) {
  const config::Key* key = config::key_table().find(name);
  return fact(values, name, key != nullptr && !key->fallback.empty() ? std::string(key->fallback) : "unset");
}

}  // namespace

std::string fact(const RunFacts& facts, const std::string& name, std::string_view if_absent) {
  return facts.contains(name) ? facts.at(name) : std::string(if_absent);
}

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
  values_["precision"] = config::name_of(job.engine.precision);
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
