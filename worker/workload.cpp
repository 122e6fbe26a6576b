#include "worker/workload.h"

#include <array>
#include <cmath>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/hub/hub.h"
#include "runtime/zero/engine.h"

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;

/// Finds the model's files, and returns its config.json.
fs::path locate(const config::ModelConfig& model, const WorkloadOptions& options, Workload& workload) {
  const auto fetch = [&](const std::string& name, std::vector<std::string> files, bool weights) {
    return hub::fetch({name, model.revision, model.cache_dir, std::move(files), weights}, options.progress);
  };
  const auto or_model = [&](const std::string& name) { return name.empty() ? model.name_or_path : name; };

  fs::path config_file = or_model(model.config_name);
  if (!fs::is_regular_file(config_file))
    config_file = fetch(config_file, {"config.json"}, false) / "config.json";
  workload.tokenizer_folder = fetch(or_model(model.tokenizer_name), data::tokenizer_file_names(), false);
  return config_file;
}

void count_steps(Workload& workload) {
  const config::Job& job = workload.job;
  const std::int64_t rows = workload.data.train->size();
  if (workload.data.task == config::Task::kCausalLm && workload.data.train->max_length() < 2) {
    throw InputError("no row of {} has two tokens, so a causal model has nothing to predict; use longer rows",
                     job.data.train_file.string());
  }
  if (job.data.drop_last && rows < job.batch.global) {
    throw InputError(
        "dataloader_drop_last leaves no step: {} has {} rows, and a step takes {}. Use a smaller batch",
        job.data.train_file.string(), rows, job.batch.global);
  }
  const data::Sampler& sampler =
      workload.sampler.emplace(data::Sampler::Options{.rows = rows,
                                                      .global_batch = job.batch.global,
                                                      .shuffle = job.data.shuffle,
                                                      .drop_last = job.data.drop_last,
                                                      .seed = job.data.seed});
  const double by_epochs = std::ceil(job.num_train_epochs * static_cast<double>(sampler.steps_per_epoch()));
  workload.total_steps = job.max_steps > 0 ? job.max_steps : static_cast<std::int64_t>(by_epochs);
}

}  // namespace

std::vector<ParameterShape> Workload::shapes() const {
  std::vector<ParameterShape> result;
  for (const models::Parameter& parameter : model->parameters()) {
    result.push_back({parameter.name, parameter.tensor.sizes().vec()});
  }
  return result;
}

std::int64_t Workload::parameter_numel() const {
  std::int64_t numel = 0;
  for (const models::Parameter& parameter : model->parameters()) numel += parameter.tensor.numel();
  return numel;
}

std::string Workload::summary() const {
  const char* precision = std::array{"fp32", "bf16", "fp16"}[static_cast<int>(job.engine.precision)];
  std::string line = fmt::format("{} with {} parameters, in {} at stage {}", description.model_type,
                                 format_count(parameter_numel()), precision, job.engine.zero.stage);
  if (const auto& train = data.train) {
    line += fmt::format("; {} training samples, {} a step, {} steps", train->size(), job.batch.global,
                        total_steps);
  }
  if (const auto& validation = data.validation) {
    line += fmt::format("; {} validation samples", validation->size());
  }
  return line;
}

StateReader Workload::initial_weights(const Notify& notify) const {
  return models::initial_weights(*model, {weights_folder, job.seed, job.model.ignore_mismatched_sizes},
                                 notify);
}

Workload load_workload(const config::JobSource& source, const WorkloadOptions& options) {
  config::Facts facts = options.facts;
  Workload workload{.job = config::resolve(source, facts)};
  config::Job& job = workload.job;

  models::Description stored =
      models::describe(locate(job.model, options, workload), job.model.config_overrides);
  stored.facts.new_head_allowed = job.model.ignore_mismatched_sizes;
  workload.data = data::load(job.data, job.task, stored.facts, workload.tokenizer_folder, options.progress,
                             options.notify);
  workload.description = models::for_task(stored, workload.data.task, workload.data.label_names);
  if (workload.data.train) count_steps(workload);

  facts.hidden_size = stored.hidden_size;
  facts.total_steps = workload.total_steps;
  job = config::resolve(source, facts);
  workload.model =
      models::build(workload.description, {.task = workload.data.task,
                                           .device = options.device,
                                           .dtype = zero::compute_type(job.engine.precision),
                                           .gradient_checkpointing = job.model.gradient_checkpointing});

  // Last, so that nobody waits for gigabytes only to hear of a bad row.
  workload.weights_folder =
      hub::fetch({job.model.name_or_path, job.model.revision, job.model.cache_dir, {}, options.fetch_weights},
                 options.progress);
  return workload;
}

}  // namespace shardrun::worker
