#include "runtime/models/description.h"

#include <algorithm>
#include <set>
#include <sstream>
#include <utility>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/input_limits.h"
#include "runtime/base/numbers.h"
#include "runtime/base/text.h"
#include "runtime/models/architecture.h"
#include "runtime/models/remote_code.h"

namespace shardrun::models {
namespace {

using config::Task;
using nlohmann::json;

constexpr const char* kCommonDefaults = R"({
  "initializer_range": 0.02, "tie_word_embeddings": true, "add_cross_attention": false, "use_cache": true,
  "pad_token_id": null, "bos_token_id": null, "eos_token_id": null, "num_labels": null, "problem_type": null})";
constexpr const char* kSingleLabel = "single_label_classification";
constexpr const char* kMultiLabel = "multi_label_classification";

/// config_overrides may set these fields although the architecture does not read them. Some are handled here,
/// some matter only to users of the export, and the rest are common with run_clm.py and have no effect there
/// either.
constexpr std::string_view kFieldsBesideArchitecture =
    " rope_theta architectures id2label label2id use_cache bos_token_id eos_token_id sep_token_id qa_dropout"
    " n_ctx reorder_and_upcast_attn summary_type summary_use_proj summary_activation summary_proj_to_labels"
    " summary_first_dropout ";

/// A config.json, and the architecture that it names.
struct Document {
  json fields;
  std::string source;
  const Architecture* architecture = nullptr;
  /// The keys that its settings have been asked for.
  mutable std::set<std::string> asked;

  json with_defaults() const {
    json all = json::parse(kCommonDefaults);
    all.update(json::parse(architecture->defaults));
    all.update(fields);
    return all;
  }

  Settings settings() const { return {with_defaults(), source, &asked}; }
};

const Architecture& architecture_of(const Settings& settings) {
  const std::string type = settings.has("model_type") ? settings.text("model_type") : "";
  std::vector<std::string> known;
  for (const Architecture& architecture : architectures()) {
    if (architecture.model_type == type) return architecture;
    known.push_back(architecture.model_type);
  }
  const std::string advice = fmt::format("the supported ones are {}", fmt::join(known, ", "));
  if (type.empty()) settings.reject("model_type", advice);
  settings.lack("model_type", advice);
}

Document parse(const std::string& text, const std::string& source = "config.json") {
  Document document = {.source = source};
  try {
    document.fields = json::parse(text);
  } catch (const json::exception& error) {
    throw InputError("{} is not valid JSON: {}", source, error.what());
  }
  json& fields = document.fields;
  if (!fields.is_object())
    throw InputError("{} holds a JSON {}; it must be an object", source, fields.type_name());
  document.architecture = &architecture_of(Settings(fields, source));
  for (const auto& [alias, key] : document.architecture->aliases) {
    if (!fields.contains(alias)) continue;
    fields[key] = fields[alias];
    fields.erase(alias);
  }
  return document;
}

/// Spelled as in Python or in JSON. One of the wrong type is reported when the field is read.
json override_value(const std::string& text, const json& old) {
  const std::string word = lower_case(text);
  if (old.is_boolean()) {
    if (word == "true" || word == "1" || word == "y" || word == "yes") return true;
    if (word == "false" || word == "0" || word == "n" || word == "no") return false;
  }
  if (word == "none") return nullptr;
  const json number =
      json::parse(text.starts_with('.') ? "0" + text : text, nullptr, /*allow_exceptions=*/false);
  return old.is_string() || number.is_discarded() ? json(text) : number;
}

/// transformers 5 saves fields that it derives from others, and then goes by those.
void update_derived_fields(json& fields, const std::string& key) {
  const auto holds = [&](const char* name, const char* part) {
    return fields.contains(name) && fields[name].contains(part);
  };
  for (const char* rope : {"rope_parameters", "rope_scaling"}) {
    if (key == "rope_theta" && holds(rope, "rope_theta")) fields[rope]["rope_theta"] = fields[key];
  }
  if (key == "rope_scaling") {
    if (holds("rope_parameters", "rope_theta"))
      fields["rope_theta"] = json(fields["rope_parameters"]["rope_theta"]);
    fields.erase("rope_parameters");
  }
  if (key == "use_sliding_window" || key == "max_window_layers") fields.erase("layer_types");
  if (key == "num_hidden_layers" && fields.contains("layer_types")) {
    json& types = fields["layer_types"];
    while (types.is_array() && !types.empty() && json(types.size()) > fields[key])
      types.erase(types.size() - 1);
  }
  if (key == "num_labels") {
    fields.erase("id2label");
    fields.erase("label2id");
  }
}

/// Returns the field's key.
std::string apply_override(Document& document, const std::string& item) {
  const std::size_t equals = item.find('=');
  const bool ascii = std::ranges::all_of(item, [](unsigned char c) { return c < 0x80; });
  if (equals == std::string::npos || !ascii) {
    throw InputError("config_overrides has '{}'; write it as key=value,key=value", item);
  }
  std::string key(trimmed(item.substr(0, equals)));
  if (document.architecture->aliases.contains(key)) key = document.architecture->aliases.at(key);
  json known = document.with_defaults();
  known.erase("model_type");
  if (!known.contains(key)) {
    std::vector<std::string> keys;
    for (const auto& field : known.items()) keys.push_back(field.key());
    const auto meant = close_match(key, keys);
    throw InputError("config_overrides sets '{}', which a {} model does not have; {}", key,
                     document.architecture->model_type,
                     meant ? fmt::format("did you mean '{}'?", *meant) : "remove it");
  }
  document.fields[key] = override_value(std::string(trimmed(item.substr(equals + 1))), known[key]);
  update_derived_fields(document.fields, key);
  return key;
}

void refuse_unsupported(const Document& document, const Settings& settings, const Traits& traits) {
  if (settings.flag("add_cross_attention")) {
    settings.lack("add_cross_attention", "cross-attention is not supported, so set it to false");
  }
  if (!document.fields.value("pruned_heads", json()).empty()) {
    settings.reject("pruned_heads", "pruned attention heads are not supported, so use the unpruned model");
  }
  if (settings.has("quantization_config")) {
    settings.reject("quantization_config", "a quantised model cannot be trained, so use the original one");
  }
  if (settings.has("is_causal") && settings.flag("is_causal") != traits.causal) {
    settings.lack("is_causal", "changing the direction of attention this way is not supported, so remove it");
  }
}

/// Files have ids as numbers and as strings.
std::optional<std::int64_t> label_id(const json& value) {
  const auto id = to_number<std::int64_t>(value.is_string() ? value.get<std::string>() : value.dump());
  return id && *id >= 0 ? id : std::nullopt;
}

void read_labels(const json& fields, const Settings& settings, data::ModelFacts& facts) {
  if (settings.has("num_labels")) facts.num_labels = settings.size("num_labels");
  for (const char* key : {"id2label", "label2id"}) {
    if (settings.has(key) && !fields[key].is_object()) settings.reject(key, "use a JSON object");
  }
  if (settings.has("label2id")) {
    for (const auto& [name, value] : fields["label2id"].items()) {
      if (!label_id(value)) settings.reject("label2id", "give each label a whole number from 0");
      facts.label_aliases[name] = *label_id(value);
    }
  }
  std::map<std::int64_t, std::string> names;
  for (const auto& [name, id] : facts.label_aliases) names[id] = name;
  if (settings.has("id2label") && !fields["id2label"].empty()) {
    facts.num_labels = std::ssize(fields["id2label"]);
    names.erase(names.lower_bound(*facts.num_labels), names.end());
    for (const auto& [id, name] : fields["id2label"].items()) {
      if (!label_id(id)) settings.reject("id2label", "use whole numbers from 0 as its keys");
      // People set one of the two fields, and leave transformers' default in the other.
      if (name == "LABEL_" + id && names.contains(*label_id(id))) continue;
      names[*label_id(id)] = name.is_string() ? name.get<std::string>() : name.dump();
    }
  }
  for (const auto& [id, name] : names) facts.label2id[name] = id;
}

std::string problem_type(const Settings& settings) {
  if (!settings.has("problem_type")) return "";
  std::string type = settings.text("problem_type");
  if (type != "regression" && type != kSingleLabel && type != kMultiLabel) {
    settings.reject("problem_type", fmt::format("use regression or {}", kSingleLabel));
  }
  return type;
}

const std::string& class_name(const Architecture& architecture, Task task) {
  if (task == Task::kCausalLm) return architecture.causal_lm_class;
  return task == Task::kMaskedLm ? architecture.masked_lm_class : architecture.classifier_class;
}

std::optional<Task> saved_task(const Document& document, const Settings& settings,
                               const data::ModelFacts& facts) {
  const std::string problem = problem_type(settings);
  const bool regression = problem == "regression" || (problem.empty() && facts.num_labels == 1);
  const json classes = document.fields.value("architectures", json());
  for (const Task task : facts.tasks) {
    if (task == (regression ? Task::kClassification : Task::kRegression)) continue;
    if (std::find(classes.begin(), classes.end(), class_name(*document.architecture, task)) !=
        classes.end()) {
      return task;
    }
  }
  return std::nullopt;
}

std::string unsupported_class(const Document& document) {
  for (const json& name : document.fields.value("architectures", json())) {
    for (const char* head :
         {"TokenClassification", "QuestionAnswering", "MultipleChoice", "NextSentencePrediction"}) {
      if (name.is_string() && name.get<std::string>().ends_with(head)) return name.get<std::string>();
    }
  }
  return "";
}

Assembly assemble(const Document& document, const Head& head, std::optional<LoraTargets> lora = {}) {
  const Settings settings = document.settings();
  Assembly assembly = {document.architecture, Blueprint(settings.deviation(), std::move(lora))};
  assembly.blocks = document.architecture->assemble(settings, head, assembly.blueprint);
  return assembly;
}

Description check(const Document& document) {
  const Settings settings = document.settings();
  const Traits traits = document.architecture->traits(settings);
  refuse_unsupported(document, settings, traits);
  data::ModelFacts facts = {.vocab_size = traits.features > 0 ? 0 : settings.size("vocab_size"),
                            .max_positions = traits.max_positions,
                            .type_vocab_size = traits.type_vocab_size,
                            .features = traits.features,
                            .positions_after_padding = traits.positions_after_padding,
                            .types_are_words = traits.types_are_words,
                            .unsupported_class = unsupported_class(document)};
  for (const Task task :
       {Task::kClassification, Task::kRegression, traits.causal ? Task::kCausalLm : Task::kMaskedLm}) {
    if (class_name(*document.architecture, task).empty()) continue;
    if (traits.features > 0 && Head{task}.predicts_tokens()) continue;
    facts.tasks.push_back(task);
    assemble(document, {task, 1});  // Reads, and so checks, every field that the task uses.
  }
  if (const auto id = settings.pad_token(); id && *id >= 0 && *id < facts.vocab_size) facts.pad_token_id = id;
  read_labels(document.fields, settings, facts);
  facts.saved_task = saved_task(document, settings, facts);
  return {document.architecture->model_type, document.fields.dump(2) + "\n", traits.hidden_size,
          std::move(facts)};
}

[[noreturn]] void refuse_task(const Document& document, Task task) {
  const Architecture& architecture = *document.architecture;
  const bool causal = task == Task::kCausalLm;
  const Settings settings = document.settings();
  if (architecture.traits(settings).features > 0) {
    settings.reject("vocab_size", "a model of feature vectors can only do classification or regression");
  }
  if (!class_name(architecture, task).empty()) {
    const std::string& key = architecture.causal_switch;
    settings.reject(key, fmt::format("for task {}, set config_overrides to \"{}={}\"",
                                     causal ? "causal_lm" : "masked_lm", key, !settings.flag(key)));
  }
  throw InputError("task is {}, which a {} model cannot do; use {} or another model",
                   causal ? "causal_lm" : "masked_lm", architecture.model_type,
                   causal ? "masked_lm" : "causal_lm");
}

void set_labels(json& fields, const char* problem, const std::vector<std::string>& names) {
  if (problem != nullptr) fields["problem_type"] = problem;
  for (std::size_t id = 0; id < names.size(); ++id) {
    fields["id2label"][std::to_string(id)] = names[id];
    fields["label2id"][names[id]] = id;
  }
}

void refuse_all(const std::vector<std::string>& problems) {
  if (!problems.empty()) throw InputError("{}", fmt::join(problems, "\n"));
}

/// The task's head replaces some fields, and must not undo what the job has asked for.
void refuse_undone_overrides(const std::vector<std::string>& keys, const json& before, const json& after) {
  for (const std::string& key : keys) {
    const json asked = before.value(key, json());
    const json result =
        key == "num_labels" ? json(after.value("id2label", json()).size()) : after.value(key, json());
    if (asked.is_null() || asked == result) continue;
    throw InputError(
        "config_overrides sets {} to {}, but the task and the labels make it {}; correct them, or remove it",
        key, asked.dump(), result.dump(-1, ' ', true).substr(0, 100));
  }
}

}  // namespace

Description describe(const std::filesystem::path& config_file, const std::string& overrides) {
  Document document = parse(read_json_file(config_file), config_file.string());
  if (!overrides.empty()) document.source += " with config_overrides";
  std::istringstream items(overrides);
  const json before = document.with_defaults();
  std::vector<std::string> keys;
  std::vector<std::string> problems;
  for (std::string item; std::getline(items, item, ',');) {
    try {
      keys.push_back(apply_override(document, item));
    } catch (const InputError& error) {
      problems.emplace_back(error.what());
    }
  }
  refuse_all(problems);
  Description description = check(document);
  for (const std::string& key : keys) {
    if (document.asked.contains(key) ||
        kFieldsBesideArchitecture.find(' ' + key + ' ') != std::string_view::npos ||
        before.value(key, json()) == document.fields.value(key, json())) {
      continue;
    }
    problems.push_back(
        fmt::format("config_overrides sets '{}', which has no effect on this {} model; remove it", key,
                    description.model_type));
  }
  refuse_all(problems);
  description.facts.may_grow = std::ranges::count(keys, "vocab_size") == 0;
  description.overridden = std::move(keys);
  return description;
}

void check_task(const Description& description, Task task) {
  if (std::ranges::count(description.facts.tasks, task) == 0)
    refuse_task(parse(description.config_json), task);
}

void read_labels(const json& fields, data::ModelFacts& facts) {
  read_labels(fields, Settings(fields, "config.json"), facts);
}

void set_head(json& fields, Task task, const std::vector<std::string>& label_names,
              const std::vector<std::string>& overridden) {
  const json before = fields;
  if (const Settings settings(fields, "config.json");
      task == Task::kClassification && problem_type(settings) == kMultiLabel) {
    settings.reject("problem_type",
                    fmt::format("for one label a row set config_overrides to \"problem_type={}\", and for "
                                "several set task to multi_label",
                                kSingleLabel));
  }
  if (task == Task::kClassification && label_names.size() < 2) {
    throw InputError("classification needs two classes or more, and the data has {}; check label_column_name",
                     label_names.size());
  }
  // from_pretrained would cast the export to a type named here, whatever type it was written in.
  for (const char* stale :
       {"dtype", "torch_dtype", "num_labels", "_num_labels", "id2label", "label2id", "problem_type"}) {
    fields.erase(stale);
  }
  if (task == Task::kClassification) set_labels(fields, kSingleLabel, label_names);
  if (task == Task::kRegression) set_labels(fields, "regression", {"LABEL_0"});
  if (task == Task::kMultiLabel) set_labels(fields, kMultiLabel, label_names);
  if (task == Task::kTokenClassification) set_labels(fields, nullptr, label_names);
  refuse_undone_overrides(overridden, before, fields);
}

Description for_task(const Description& description, Task task, const std::vector<std::string>& label_names,
                     std::int64_t vocab_size) {
  check_task(description, task);
  Document document = parse(description.config_json);
  const json before = document.fields;
  set_head(document.fields, task, label_names, description.overridden);
  drop_remote_code(document.fields);
  if (vocab_size > description.facts.vocab_size) document.fields["vocab_size"] = vocab_size;
  document.fields["architectures"] = json::array({class_name(*document.architecture, task)});
  refuse_undone_overrides(description.overridden, before, document.fields);
  return check(document);
}

Assembly assemble(const std::string& config_json, Task task, const std::optional<config::LoraConfig>& lora) {
  const Document document = parse(config_json);
  std::optional<LoraTargets> targets;
  if (lora) targets.emplace(*lora, task, document.architecture->lora_targets);
  return assemble(document, {task, std::ssize(document.fields.value("id2label", json()))},
                  std::move(targets));
}

}  // namespace shardrun::models
