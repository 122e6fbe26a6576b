#include "worker/train/implementation.h"

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/config/keys.h"
#include "runtime/models/remote_code.h"
#include "runtime/models/settings.h"

namespace shardrun::worker {
namespace {

using config::Implementation;
using config::Task;

std::shared_ptr<hosted::Source> open_hosted(const config::Job& job, const ModelFiles& files,
                                            const std::string& reason) {
  const config::ModelConfig& model = job.model;
  if (model.implementation == Implementation::kBuiltIn)
    throw InputError("{}, or remove model_impl so that transformers computes the model", reason);
  const auto commit = files.commits.find(
      commit_key(model.config_name.empty() ? model.name_or_path : model.config_name, model));
  hosted::Source::Options options{.config_file = files.config, .reason = reason};
  if (commit != files.commits.end()) options.commit = commit->second;
  return std::make_shared<hosted::Source>(model, options);
}

/// Empty if the built-in models can do the task.
std::string task_obstacle(std::optional<Task> task) {
  if (task != Task::kSeq2Seq && task != Task::kTokenClassification && task != Task::kMultiLabel) return "";
  return fmt::format("no built-in model does the task {}; set another task", config::name_of(*task));
}

/// The rows may call for a head that only transformers has.
void offer_other_heads(models::Description& model) {
  if (model.model_type == "gru" || model.model_type == "lstm") return;
  data::ModelFacts& facts = model.facts;
  facts.tasks.insert(facts.tasks.end(), {Task::kTokenClassification, Task::kMultiLabel});
  if (facts.unsupported_class.ends_with("TokenClassification")) {
    facts.unsupported_class.clear();
    facts.saved_task = Task::kTokenClassification;
  }
  const nlohmann::json problem = nlohmann::json::parse(model.config_json)["problem_type"];
  if (facts.saved_task == Task::kClassification && problem == "multi_label_classification")
    facts.saved_task = Task::kMultiLabel;
}

}  // namespace

models::Description describe_model(const config::Job& job, const ModelFiles& files,
                                   std::shared_ptr<hosted::Source>& hosted) {
  std::string reason = job.model.implementation == Implementation::kTransformers
                           ? "model_impl is transformers"
                           : task_obstacle(job.task);
  models::Description model;
  try {
    if (reason.empty()) model = models::describe(files.config, job.model.config_overrides);
  } catch (const models::NotBuiltIn& error) {
    reason = error.what();
  }
  if (!reason.empty()) {
    hosted = open_hosted(job, files, reason);
    model = hosted->description(job.task);
  }
  if (job.model.pooling) {
    throw InputError(
        "pooling is for the new head of an ONNX graph, and a {} model has a head of its own; remove it",
        model.model_type);
  }
  if (hosted) return model;
  if (job.task) models::check_task(model, *job.task);
  offer_other_heads(model);
  return model;
}

std::shared_ptr<hosted::Source> host_for_task(const config::Job& job, const ModelFiles& files, Task task) {
  std::string reason = task_obstacle(task);
  if (const std::string own = models::remote_class(files.config, task);
      job.model.trust_remote_code && !own.empty()) {
    reason = fmt::format(
        "{} names {} in its auto_map, and no built-in model runs that; remove "
        "trust_remote_code",
        files.config.string(), own);
  }
  return reason.empty() ? nullptr : open_hosted(job, files, reason);
}

}  // namespace shardrun::worker
