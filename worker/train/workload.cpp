#include "worker/train/workload.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/ranges.h>
#include <fnmatch.h>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/keys.h"
#include "runtime/data/classes.h"
#include "runtime/models/remote_code.h"
#include "runtime/onnx/trainable_graph.h"
#include "runtime/zero/engine.h"
#include "worker/train/chat_files.h"
#include "worker/train/dataset_files.h"
#include "worker/train/glue.h"
#include "worker/train/implementation.h"
#include "worker/train/scores.h"

namespace shardrun::worker {
namespace {

/// By the whole name, or by any run of the parts between its dots.
bool matches(const std::string& pattern, const models::Parameter& parameter) {
  const auto fits = [&](const std::string& name) {
    return ::fnmatch(("*." + pattern + ".*").c_str(), ('.' + name + '.').c_str(), 0) == 0;
  };
  return fits(parameter.name) || std::ranges::any_of(parameter.origin.tied_names, fits);
}

void freeze(const std::vector<models::Parameter>& parameters, const std::vector<std::string>& patterns) {
  std::vector<std::string> names;
  names.reserve(parameters.size());
  for (const models::Parameter& parameter : parameters) names.push_back(parameter.name);
  for (const std::string& pattern : patterns) {
    bool found = false;
    for (const models::Parameter& parameter : parameters) {
      if (!matches(pattern, parameter)) continue;
      parameter.tensor.set_requires_grad(false);
      found = true;
    }
    if (found) continue;
    throw InputError(
        "freeze_parameters has {:?}, which matches no parameter; the nearest name is {}. Give whole parts of "
        "names, with *, ? and [0-5] as in a shell",
        pattern, nearest(pattern, names));
  }
  if (std::ranges::none_of(parameters,
                           [](const models::Parameter& one) { return one.tensor.requires_grad(); })) {
    throw InputError("freeze_parameters matches all {} parameters, so nothing is left to train",
                     names.size());
  }
}

std::shared_ptr<onnx::TrainableGraph> open_graph(const config::Job& job, const ModelFiles& files) {
  if (job.model.implementation == config::Implementation::kTransformers)
    throw InputError("model_impl is transformers, but {} is an ONNX graph; remove it", files.graph.string());
  if (!job.model.config_overrides.empty()) {
    throw InputError("config_overrides cannot change the graph {}; export the model again",
                     files.graph.string());
  }
  if (job.export_dtype != config::Precision::kFp32) {
    throw InputError(
        "export_dtype does not apply to an ONNX graph, whose weights keep their types; remove it");
  }
  return std::make_shared<onnx::TrainableGraph>(files.graph, files.config);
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

std::vector<std::string> scores_of(const config::Job& job, const data::Data& data) {
  std::vector<std::string> names = score_names(data, job.data);
  for (const std::string_view name : glue_score_names(job.data.dataset.glue_task)) names.emplace_back(name);
  return names;
}

/// Where a metric only guards a checkpoint from pruning, the job can do without it.
void check_best_metric(config::Job& job, const data::Data& data) {
  if (job.best.metric.empty()) return;
  const std::vector<std::string> names = scores_of(job, data);
  if (data.validation && std::ranges::count(names, job.best.metric) > 0) return;
  const std::string cause =
      data.validation ? fmt::format("metric_for_best_model asks for {}, and this job's evaluations give {}",
                                    job.best.metric, fmt::join(names, ", "))
                      : "the job has no validation_file";
  if (job.best.load_at_end || job.save.strategy == config::Interval::kBest) {
    throw InputError("no best checkpoint can be chosen: {}", cause);
  }
  job.notes.push_back("no best checkpoint is chosen, because " + cause);
  job.best = {};
}

/// The most tokens in a micro-batch of packed rows; 0 without packing.
std::int64_t packed_tokens(const Workload& workload) {
  const data::Data& data = workload.data;
  const data::Dataset* rows = data.train ? data.train.get() : data.validation.get();
  if (!workload.job.data.packing || data.task != config::Task::kCausalLm || rows == nullptr) return 0;
  return (data.train ? workload.job.batch.micro : workload.job.batch.eval) * rows->max_length();
}

void check_stopping_metric(const config::Job& job, const data::Data& data) {
  const std::string& metric = job.early_stopping.metric;
  if (metric.empty()) return;
  if (!data.validation)
    throw InputError("early_stopping_patience counts evaluations, but the job has no validation_file");
  if (const auto names = scores_of(job, data); std::ranges::count(names, metric) == 0) {
    throw InputError(
        "early stopping cannot watch {}, since this job's evaluations give {}; set metric_for_best_model",
        metric, fmt::join(names, ", "));
  }
}

}  // namespace

std::unique_ptr<models::Model> Workload::build_model(c10::Device device, bool gradient_checkpointing) const {
  const models::BuildOptions options{.task = data.task,
                                     .device = device,
                                     .dtype = zero::compute_type(job.engine.precision),
                                     .gradient_checkpointing = gradient_checkpointing,
                                     .lora = job.model.lora};
  std::unique_ptr<models::Model> built;
  if (hosted) {
    built = hosted->build(options, weight_options(), packed_tokens(*this));
  } else {
    built = graph ? onnx::build(graph->compiled(), options) : models::build(description, options);
  }
  freeze(built->parameters(), job.model.freeze_parameters);
  return built;
}

hosted::Model* Workload::hosted_model() const { return dynamic_cast<hosted::Model*>(model.get()); }

hosted::Tensors Workload::buffers() const { return hosted ? hosted_model()->buffers() : hosted::Tensors(); }

std::vector<ParameterShape> Workload::shapes() const {
  std::vector<ParameterShape> result;
  for (const models::Parameter& parameter : model->parameters()) {
    result.push_back({parameter.name, parameter.tensor.sizes().vec()});
  }
  for (const auto& [name, buffer] : buffers()) result.push_back({name, buffer.sizes().vec()});
  return result;
}

std::int64_t Workload::parameter_numel(bool trained_only) const {
  std::int64_t numel = 0;
  for (const models::Parameter& parameter : model->parameters())
    numel += trained_only && !parameter.tensor.requires_grad() ? 0 : parameter.tensor.numel();
  return numel;
}

std::string Workload::summary() const {
  const std::string precision = config::name_of(job.engine.precision);
  const std::string task = config::name_of(data.task);
  const std::int64_t frozen = parameter_numel() - parameter_numel(/*trained_only=*/true);
  std::string line = fmt::format(
      "{} with {} parameters{}, in {} at stage {}; task {}",
      description.model_type + (hosted ? " of transformers" : ""), format_count(parameter_numel()),
      frozen > 0 ? " (" + format_count(frozen) + " frozen)" : "", precision, job.engine.zero.stage, task);
  if (const auto& train = data.train) {
    line += fmt::format("; {} training samples, {} a step, {} steps", train->size(), job.batch.global,
                        total_steps);
  }
  if (const auto& validation = data.validation) {
    line += fmt::format("; {} validation samples", validation->size());
  }
  if (data.test) line += fmt::format("; {} test samples", data.test->size());
  return line;
}

protocol::RunSummary Workload::report_summary() const {
  constexpr std::array kTasks{"classification",
                              "regression",
                              "causal language modelling",
                              "masked language modelling",
                              "sequence to sequence",
                              "token classification",
                              "multi-label classification"};
  return {.model = fmt::format("{}, from {}", description.model_type, job.model.name_or_path),
          .parameters = parameter_numel(),
          .task = kTasks[static_cast<int>(data.task)],
          .data = job.data.train_file.string(),
          .samples = data.train->size(),
          .global_batch = job.batch.global,
          .zero_stage = job.engine.zero.stage,
          .precision = job.engine.precision,
          .main_metric = job.best.metric};
}

models::WeightOptions Workload::weight_options() const {
  return {.folder = weights_folder,
          .seed = job.seed,
          .ignore_mismatched_sizes = job.model.ignore_mismatched_sizes,
          .trains = !job.data.train_file.empty(),
          .stored_words = stored_vocab_size,
          .words = description.facts.vocab_size,
          .given = given_by_adapter(*this)};
}

StateReader Workload::initial_weights(const Notify& notify) const {
  if (graph) return graph->initial_weights(notify);
  return with_stored_adapter(*this, hosted ? hosted_model()->initial_weights(weight_options(), notify)
                                           : models::initial_weights(*model, weight_options(), notify));
}

models::StoredNames Workload::stored_names() const {
  return hosted ? hosted_model()->stored_names() : models::stored_names(*model, weight_options());
}

Workload load_workload(const config::JobSource& source, const WorkloadOptions& options) {
  config::Facts facts = options.facts;
  Workload workload{.job = config::resolve(source, facts)};
  config::Job& job = workload.job;

  const ModelFiles files = locate(job.model, options.progress, options.notify, options.team);
  workload.adapter = open_adapter(job, files);
  workload.tokenizer_folder = files.tokenizer_folder;
  workload.commits = files.commits;
  const auto& graph = workload.graph = files.graph.empty() ? nullptr : open_graph(job, files);
  models::Description stored =
      graph ? graph->description(job.task) : describe_model(job, files, workload.hosted);
  const bool trains = !job.data.train_file.empty();
  stored.facts.new_head_allowed = trains && job.model.ignore_mismatched_sizes;
  workload.stored_vocab_size = stored.facts.vocab_size;
  DatasetFiles dataset{.config = job.data};
  if (options.read_data) {
    dataset = locate_dataset(
        with_chat_files(job, options.progress, options.notify, options.team, workload.commits), job,
        data::has_unnamed_classes(stored.facts), options.progress, options.notify, options.team);
  }
  workload.commits.insert(dataset.commits.begin(), dataset.commits.end());
  workload.data = options.read_data ? data::load(dataset.config, job.task, stored.facts,
                                                 workload.tokenizer_folder, options.progress, options.notify)
                                    : data::assume(job.data, job.task, stored.facts);
  workload.mismatched = load_mismatched(workload, dataset, stored.facts, options.progress);
  const data::Data& data = workload.data;
  if (!data.chat.date.empty()) workload.commits[kTemplateDate] = data.chat.date;
  auto& hosted = workload.hosted;
  if (!graph && !hosted) hosted = host_for_task(job, files, data.task);
  const bool trusted = job.model.trust_remote_code;
  // A graph already holds what the model's own code computes.
  if (!graph && !trusted) models::check_remote_code(files.config, data.task, trusted, options.notify);
  if (!hosted || !data.ready_rows) {
    models::check_remote_code(files.tokenizer_folder / "tokenizer_config.json", data.task, trusted,
                              options.notify);
  }
  if (job.model.router_aux_loss_coef > 0 && (!hosted || data.task != config::Task::kCausalLm))
    throw InputError("router_aux_loss_coef is for causal_lm on a mixture of experts; remove it");
  if (hosted) {
    workload.description = hosted->fit(data.task, data.label_names, data.vocab_size);
  } else {
    workload.description = graph ? graph->fit(data.task, data.label_names, job.model, job.seed, trains)
                                 : models::for_task(stored, data.task, data.label_names, data.vocab_size);
  }
  workload.description.overridden = stored.overridden;
  if (workload.data.train) count_steps(workload);
  if (!options.read_data) workload.total_steps = std::max<std::int64_t>(job.max_steps, 0);

  if (stored.hidden_size > 0) facts.hidden_size = stored.hidden_size;
  facts.total_steps = workload.total_steps;
  const config::ModelConfig model = job.model;
  job = config::resolve(source, facts);
  job.model = model;
  if (workload.data.train) check_stopping_metric(job, workload.data);
  if (workload.data.train) check_best_metric(job, workload.data);
  if (!hosted) workload.model = workload.build_model(options.device, job.model.gradient_checkpointing);

  // Last, so that nobody waits for gigabytes only to hear of a bad row.
  workload.weights_folder =
      locate_weights(job.model, files, options.fetch_weights, options.progress, options.notify, options.team);
  // transformers does not tie weights that differ in the files.
  if (hosted) workload.model = workload.build_model(options.device, job.model.gradient_checkpointing);
  if (workload.adapter) settle_adapter(workload, options.device, options.fetch_weights);
  return workload;
}

}  // namespace shardrun::worker
