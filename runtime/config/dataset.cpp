// Which splits of a data set a job takes, and what GLUE's tasks mean.

#include <algorithm>
#include <array>

#include <fmt/ranges.h>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/parts.h"

namespace shardrun::config {
namespace {

constexpr const char* kGlueRepository = "nyu-mll/glue";

struct GlueTask {
  std::string_view name;
  /// These two are divided by spaces. A regression has no classes.
  std::string_view text_columns;
  std::string_view classes;
};

constexpr auto kGlueTasks = std::to_array<GlueTask>({
    {"cola", "sentence", "unacceptable acceptable"},
    {"mnli", "premise hypothesis", "entailment neutral contradiction"},
    {"mrpc", "sentence1 sentence2", "not_equivalent equivalent"},
    {"qnli", "question sentence", "entailment not_entailment"},
    {"qqp", "question1 question2", "not_duplicate duplicate"},
    {"rte", "sentence1 sentence2", "entailment not_entailment"},
    {"sst2", "sentence", "negative positive"},
    {"stsb", "sentence1 sentence2", ""},
    {"wnli", "sentence1 sentence2", "not_entailment entailment"},
});

/// Null if the job names none.
const GlueTask* glue_task_of(Settings& settings) {
  if (!settings.has("task_name") || names_tags(settings)) return nullptr;
  std::string name = lower_case(settings.text("task_name"));
  // The benchmark's own spellings are SST-2 and STS-B.
  std::erase(name, '-');
  std::vector<std::string_view> names;
  for (const GlueTask& task : kGlueTasks) {
    if (task.name == name) return &task;
    names.push_back(task.name);
  }
  throw InputError("{}, which is not one of GLUE's tasks: {}; nor is it ner, pos or chunk",
                   settings.quote("task_name"), fmt::join(names, ", "));
}

bool uses_dataset(Settings& settings) {
  return settings.has("dataset_name") || (glue_task_of(settings) != nullptr && !settings.has("train_file"));
}

/// Whether the job has a key that only run_clm.py and run_mlm.py have.
bool is_for_language_scripts(const Settings& settings) {
  return std::ranges::any_of(
      std::array{"validation_split_percentage", "block_size", "mlm_probability", "line_by_line"},
      [&](const char* key) { return settings.has(key); });
}

/// Without a validation split, run_clm.py and run_mlm.py hold rows out, while run_classification.py and TRL
/// evaluate the test split.
std::vector<std::string> usual_validation_splits(Settings& settings) {
  std::vector<std::string> splits{"validation"};
  if (!is_for_language_scripts(settings)) splits.emplace_back("test");
  for (const std::string& removed : settings.list("remove_splits")) std::erase(splits, removed);
  return splits;
}

std::string named_split(Settings& settings, const std::string& key, const std::string& otherwise) {
  std::string name = settings.has(key) ? settings.text(key) : otherwise;
  if (std::ranges::count(settings.list("remove_splits"), name) > 0) {
    throw InputError("{}, but the job needs the split {}; set {} to another", settings.quote("remove_splits"),
                     name, key);
  }
  return name;
}

}  // namespace

void translate_glue(Settings& settings) {
  const GlueTask* task = glue_task_of(settings);
  if (task == nullptr) return;
  settings.imply("task", task->classes.empty() ? "regression" : "classification", "task_name");
  // The benchmark's own files, which a job may name, have other columns than the hub's.
  if (!uses_dataset(settings)) return;
  settings.suggest("text_column_names", fmt::to_string(fmt::join(split(task->text_columns), "\n")),
                   "task_name");
}

void choose_splits(Settings& settings, const Stages& stages, DataConfig& data) {
  HubDataset& dataset = data.dataset;
  const GlueTask* glue = glue_task_of(settings);
  if (glue != nullptr) {
    dataset.glue_task = glue->name;
    dataset.class_names = split(glue->classes);
  }
  if (!uses_dataset(settings)) return;
  if (settings.has("train_file")) {
    settings.refuse("{}, but {}; both name the training data, so remove one", "dataset_name", "train_file");
  }
  dataset.name = settings.has("dataset_name") ? settings.text("dataset_name") : kGlueRepository;
  dataset.config_name = settings.text("dataset_config_name");
  dataset.revision = settings.text("dataset_revision");
  const auto stand_in = [&](const std::string& part) {
    return DataFiles{{fmt::format("the {} split of {}", part, dataset.name)}};
  };
  const std::string suffix = dataset.glue_task == "mnli" ? "_matched" : "";

  dataset.train_split = named_split(settings, "train_split_name", "train");
  (stages.trains ? data.train_file : data.idle_train_file) = stand_in(dataset.train_split);

  if (data.validation_file.empty() && stages.evaluates != false) {
    if (settings.has("validation_split_name") || glue != nullptr) {
      dataset.validation_splits = {named_split(settings, "validation_split_name", "validation" + suffix)};
    } else if (stages.evaluates || settings.has("validation_split_percentage")) {
      dataset.validation_splits = usual_validation_splits(settings);
      data.validation_split_percentage = settings.number("validation_split_percentage");
    }
    if (!dataset.validation_splits.empty())
      data.validation_file = stand_in(dataset.validation_splits.front());
  }

  const bool predicts =
      settings.has("do_predict") ? settings.boolean("do_predict") : settings.has("test_split_name");
  if (data.test_file.empty() && predicts) {
    dataset.test_split = named_split(settings, "test_split_name", "test" + suffix);
    data.test_file = stand_in(dataset.test_split);
  }
}

}  // namespace shardrun::config
