#include "runtime/hosted/source.h"

#include <array>

#include <nlohmann/json.hpp>

#include "runtime/base/input_limits.h"
#include "runtime/hosted/python_call.h"

namespace shardrun::hosted {
namespace {

using config::Task;
using nlohmann::json;

/// In the order of config::Task.
constexpr std::array kTaskNames{"classification", "regression",           "causal_lm",  "masked_lm",
                                "seq2seq",        "token_classification", "multi_label"};

const char* task_name(Task task) { return kTaskNames.at(static_cast<std::size_t>(task)); }

Task task_named(const std::string& name) {
  return static_cast<Task>(std::ranges::find(kTaskNames, name) - kTaskNames.begin());
}

models::Description description_in(const json& reply) {
  models::Description description{.model_type = reply.at("model_type"),
                                  .config_json = reply.at("config").dump(2) + "\n",
                                  .hidden_size = reply.at("hidden_size"),
                                  .overridden = reply.at("overridden")};
  data::ModelFacts& facts = description.facts;
  facts.model_type = description.model_type;
  facts.vocab_size = reply.at("vocab_size");
  facts.max_positions = reply.at("max_positions");
  facts.type_vocab_size = reply.at("type_vocab_size");
  facts.may_grow = reply.at("may_grow");
  facts.unsupported_class = reply.at("unsupported_class");
  if (const json& id = reply.at("pad_token_id"); !id.is_null()) facts.pad_token_id = id.get<std::int64_t>();
  for (const json& task : reply.at("tasks")) facts.tasks.push_back(task_named(task));
  if (const json& task = reply.at("saved_task"); !task.is_null()) facts.saved_task = task_named(task);
  models::read_labels(reply.at("config"), facts);
  return description;
}

json settings_of(const std::optional<config::LoraConfig>& lora) {
  if (!lora) return nullptr;
  return {{"r", lora->rank},
          {"lora_alpha", lora->alpha},
          {"lora_dropout", lora->dropout},
          {"use_rslora", lora->rank_stabilized},
          {"target_modules", lora->target_modules},
          {"modules_to_save", lora->modules_to_save}};
}

}  // namespace

Source::Source(const config::ModelConfig& model, const Options& options) {
  const json router_weight = model.router_aux_loss_coef ? json(*model.router_aux_loss_coef) : json();
  const json reply = call(0, "open_source",
                          {{"reason", options.reason},
                           {"attention", model.attn_implementation},
                           {"file", options.config_file.string()},
                           {"text", read_json_file(options.config_file)},
                           {"overrides", model.config_overrides},
                           {"router_weight", router_weight},
                           {"trusted", model.trust_remote_code},
                           {"repository", model.config_name.empty() ? model.name_or_path : model.config_name},
                           {"revision", options.commit.empty() ? model.revision : options.commit},
                           {"cache_dir", std::string(model.cache_dir)}});
  object_ = reply.at("object");
  stored_ = description_in(call(object_, "describe", json::object()));
}

models::Description Source::description(std::optional<Task> task) const {
  if (task) call(object_, "check_task", {{"task", task_name(*task)}});
  return stored_;
}

models::Description Source::fit(Task task, const std::vector<std::string>& label_names,
                                std::int64_t vocab_size) {
  json fields = json::parse(description(task).config_json);
  models::set_head(fields, task, label_names, stored_.overridden);
  const json reply =
      call(object_, "fit", {{"task", task_name(task)}, {"fields", fields}, {"vocab_size", vocab_size}});
  is_decoder_ = reply.at("is_decoder");
  reads_last_column_ = reply.at("reads_last_column");
  files_ = reply.at("files");
  return description_in(reply);
}

std::unique_ptr<Model> Source::build(const models::BuildOptions& options,
                                     const models::WeightOptions& weights, std::int64_t packed_tokens) const {
  Tensors tensors;
  const json reply = call(0, "build_model",
                          {{"source", object_},
                           {"device", options.device.str()},
                           {"dtype", c10::toString(options.dtype)},
                           {"gradient_checkpointing", options.gradient_checkpointing},
                           {"lora", settings_of(options.lora)},
                           {"folder", weights.folder.string()},
                           {"seed", weights.seed},
                           {"grown", {weights.stored_words, weights.words}}},
                          &tensors);
  return std::make_unique<Model>(reply, tensors, options, packed_tokens);
}

}  // namespace shardrun::hosted
