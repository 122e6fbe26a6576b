#include "worker/train/tracker_settings.h"

#include <nlohmann/json.hpp>

#include "runtime/base/files.h"
#include "runtime/config/keys.h"

namespace shardrun::worker {
namespace {

/// Numbers and booleans as such, so that a tracker can sort and filter runs by them.
nlohmann::json typed_setting(const config::Setting& setting) {
  const config::Key* key = config::key_table().find(setting.key);
  const config::Shape shape = key != nullptr ? key->type.shape : config::Shape::kNumber;
  const bool is_text =
      shape != config::Shape::kBoolean && shape != config::Shape::kInteger && shape != config::Shape::kNumber;
  if (is_text || !nlohmann::json::accept(setting.value)) return setting.value;
  return nlohmann::json::parse(setting.value);
}

}  // namespace

void write_tracker_settings(const Workload& workload, const std::string& run_id, const Notify& notify) {
  const config::Job& job = workload.job;
  auto settings =
      nlohmann::json::parse(workload.description.config_json, nullptr, /*allow_exceptions=*/false);
  if (!settings.is_object()) settings = nlohmann::json::object();
  bool logs_each_step = true;
  // Keys that hold a token have no value here, since they are dropped as a job is read.
  for (const config::Setting& setting : job.settings) {
    settings[setting.key] = typed_setting(setting);
    if (setting.key == "logging_steps" && setting.origin != config::Origin::kDefault) logs_each_step = false;
  }
  settings["model/num_parameters"] = workload.parameter_numel();
  const nlohmann::json described = {{"run", run_id},
                                    {"run_name", job.run_name},
                                    {"logging_steps", logs_each_step ? 1.0 : job.logging_steps},
                                    {"total_steps", workload.total_steps},
                                    {"settings", settings}};
  try {
    write_file_atomically(job.output_dir / ".shardrun/tracked.json",
                          described.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
  } catch (const Error& error) {
    notify(fmt::format("the trackers will lack the job's settings: {}", error.what()));
  }
}

}  // namespace shardrun::worker
