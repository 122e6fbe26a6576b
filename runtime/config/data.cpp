#include <array>
#include <cstdlib>

#include "runtime/base/error.h"
#include "runtime/base/seeds.h"
#include "runtime/config/parts.h"

namespace shardrun::config {
namespace {

struct LanguageKey {
  const char* name;
  /// Empty if both kinds of language model have it.
  std::string_view task;
};

/// The keys of run_clm.py, run_mlm.py and TRL that no classifier has.
constexpr std::array<LanguageKey, 5> kLanguageKeys{{{"mlm_probability", "masked_lm"},
                                                    {"completion_only_loss", "causal_lm"},
                                                    {"block_size", ""},
                                                    {"line_by_line", ""},
                                                    {"keep_linebreaks", ""}}};

/// Whether the job gives the key a value other than its default.
bool is_changed(Settings& settings, const std::string& key) {
  return settings.has(key) && settings.text(key) != key_table().find(key)->fallback;
}

DataFiles files_of(Settings& settings, const std::string& key) {
  const std::vector<std::string> paths = settings.list(key);
  return {{paths.begin(), paths.end()}};
}

std::vector<std::filesystem::path> cache_folders(Settings& settings) {
  if (settings.has("data_cache_dir")) return {settings.text("data_cache_dir")};
  for (const auto& [variable, below] :
       {std::pair("SHARDRUN_CACHE", "data"), std::pair("XDG_CACHE_HOME", "shardrun/data"),
        std::pair("HOME", ".cache/shardrun/data")}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return {std::filesystem::path(folder) / below};
  }
  return {};
}

/// Naming train_file is enough, unless the job says which of the Trainer's stages to run.
bool wants_training(Settings& settings) {
  if (settings.has("do_train")) return settings.boolean("do_train");
  for (const char* stage : {"do_eval", "do_predict"}) {
    if (!is_set_to(settings, stage, true)) continue;
    if (settings.has("train_file") || settings.has("dataset_name") || settings.has("task_name")) {
      settings.note("{} is set and do_train is not, so as in the Trainer nothing is trained", stage);
    }
    return false;
  }
  return true;
}

void choose_files(Settings& settings, DataConfig& data) {
  // As in the Trainer, an evaluation strategy overrides do_eval.
  const bool asked = is_set_to(settings, "do_eval", true) || settings.text("eval_strategy") != "no";
  const bool declined = !asked && is_set_to(settings, "do_eval", false);
  const bool trains = wants_training(settings);
  (trains ? data.train_file : data.idle_train_file) = files_of(settings, "train_file");
  if (!declined) data.validation_file = files_of(settings, "validation_file");
  if (!is_set_to(settings, "do_predict", false)) data.test_file = files_of(settings, "test_file");
  const bool holds_out = settings.has("train_file") && data.validation_file.empty() && !declined &&
                         (asked || settings.has("validation_split_percentage"));
  data.validation_split_percentage = holds_out ? settings.number("validation_split_percentage") : 0;
  choose_splits(settings, {trains, asked || declined ? std::optional(asked) : std::nullopt}, data);
  if (data.test_file.empty() && is_set_to(settings, "do_predict", true)) {
    settings.refuse("{}, but the job has no test_file", "do_predict");
  }
  if (data.train_file.empty() && data.validation_file.empty() && data.test_file.empty() &&
      data.validation_split_percentage == 0) {
    throw InputError(
        "the job has nothing to train or evaluate on; give train_file or validation_file{}",
        settings.has("train_file") || settings.has("validation_file") ? ", and set do_train or do_eval" : "");
  }
  if (data.train_file.empty() && is_set_to(settings, "do_train", true)) {
    settings.refuse("{}, but the job has no train_file", "do_train");
  }
}

std::uint64_t seed_of_order(Settings& settings) {
  const std::uint64_t seed = settings.integer(settings.has("data_seed") ? "data_seed" : "seed");
  if (!is_set_to(settings, "shuffle_train_dataset", true) || !is_changed(settings, "shuffle_seed"))
    return seed;
  return derive_seed(seed, "shuffle", settings.integer("shuffle_seed"));
}

/// Takes the task from a key that only one task has, and refuses a key that the task would drop.
void match_keys_to_task(Settings& settings) {
  for (const auto& [key, own_task] : kLanguageKeys) {
    if (!settings.has(key)) continue;
    if (!settings.has("task")) {
      if (own_task.empty()) continue;
      settings.suggest("task", std::string(own_task), key);
      settings.note("{}, so the task is {}", settings.quote(key), own_task);
    }
    const std::string task = settings.text("task");
    if ((own_task.empty() ? task.ends_with("_lm") : task == own_task) || !is_changed(settings, key)) continue;
    throw InputError("{}, which is for {}, but {} makes the task {}; remove one of them", settings.quote(key),
                     own_task.empty() ? "language models" : own_task, settings.find("task")->source, task);
  }
}

}  // namespace

void infer_task(Settings& settings) {
  translate_task_keys(settings);
  if (is_set_to(settings, "do_regression", true)) settings.imply("task", "regression", "do_regression");
  if (is_set_to(settings, "do_regression", false)) {
    const bool language = settings.has("task") && settings.text("task").ends_with("_lm");
    if (!language && !settings.is("task", "multi_label"))
      settings.imply("task", "classification", "do_regression");
  }
  infer_task_from_chat_keys(settings);
  match_keys_to_task(settings);
}

DataConfig data_of(Settings& settings) {
  auto data = read_fields<DataConfig>(settings);
  choose_files(settings, data);
  read_chat_keys(settings, data);
  data.seq2seq = read_fields<Seq2SeqConfig>(settings);
  for (const LanguageKey& key : kLanguageKeys) {
    if (!settings.has(key.name)) continue;
    const bool decides = !key.task.empty() || is_changed(settings, key.name);
    std::string& first = decides ? data.language_key : data.default_language_key;
    if (first.empty()) first = settings.quote(key.name);
  }
  if (data.block_size && data.max_seq_length && data.block_size != data.max_seq_length) {
    settings.refuse("{}, but {}; both give the length of a row, so remove one", "block_size",
                    "max_seq_length");
  }
  if (!data.validation_file.empty() || data.validation_split_percentage > 0) {
    data.max_eval_samples = settings.optional_integer("max_eval_samples");
  }
  if (!data.test_file.empty()) data.max_predict_samples = settings.optional_integer("max_predict_samples");
  data.cache_folders = cache_folders(settings);
  data.shuffle = settings.text("train_sampling_strategy") == "random";
  data.seed = seed_of_order(settings);
  if (is_set_to(settings, "shuffle_train_dataset", true) && (data.max_train_samples || !data.shuffle)) {
    settings.refuse(
        "{}, which is not supported beside max_train_samples or sequential order; shuffle the file itself",
        "shuffle_train_dataset");
  }
  return data;
}

}  // namespace shardrun::config
