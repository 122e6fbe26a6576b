#include <cstdlib>

#include "runtime/base/error.h"
#include "runtime/config/keys.h"
#include "runtime/config/parts.h"

namespace shardrun::config {
namespace {

constexpr Type kSeed{Shape::kInteger, 0, 9e15};
constexpr Type kFiles{Shape::kFiles};

DataFiles files_of(Settings& settings, const std::string& key) {
  const std::vector<std::string> paths = split(settings.text(key), "\n");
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

void choose_files(Settings& settings, DataConfig& data) {
  // As in the Trainer, an evaluation strategy overrides do_eval.
  const bool asked = is_set_to(settings, "do_eval", true) || settings.text("eval_strategy") != "no";
  const bool declined = !asked && is_set_to(settings, "do_eval", false);
  if (!is_set_to(settings, "do_train", false)) data.train_file = files_of(settings, "train_file");
  if (!declined) data.validation_file = files_of(settings, "validation_file");
  if (!is_set_to(settings, "do_predict", false)) data.test_file = files_of(settings, "test_file");
  if (data.test_file.empty() && is_set_to(settings, "do_predict", true)) {
    throw InputError("{}, but the job has no test_file", settings.quote("do_predict"));
  }
  if (data.train_file.empty() && data.validation_file.empty() && data.test_file.empty()) {
    throw InputError("the job has nothing to train or evaluate on; give train_file or validation_file{}",
                     settings.has("train_file") || settings.has("validation_file")
                         ? ", and do not set do_train and do_eval to false"
                         : "");
  }
  if (data.train_file.empty() && is_set_to(settings, "do_train", true)) {
    throw InputError("{}, but the job has no train_file", settings.quote("do_train"));
  }
  const bool holds_out =
      data.validation_file.empty() && !declined && (asked || settings.has("validation_split_percentage"));
  data.validation_split_percentage = holds_out ? settings.number("validation_split_percentage") : 0;
}

}  // namespace

void add_data_keys(KeyTable& t) {
  t.honoured("train_file", kFiles, "", "The training data");
  t.honoured("validation_file", kFiles, "", "The evaluation data");
  t.honoured("test_file", kFiles, "", "Rows to predict the labels of");
  t.honoured("do_predict", kBoolean, "", "False leaves test_file out");
  t.honoured("do_train", kBoolean, "true", "False leaves train_file out");
  t.honoured("do_eval", kBoolean, "",
             "False leaves validation_file out; true holds out part of a language model's train_file if "
             "there is none");
  t.honoured("validation_split_percentage",
             {.shape = Shape::kNumber, .min = 0, .max = 100, .excludes_max = true}, "5",
             "The part held out, if this key, do_eval or eval_strategy asks for evaluation");
  t.honoured("text_column_names", {Shape::kList}, "", "The column of the text, or the two of a pair");
  t.honoured("text_column_delimiter", kText, "", "Joins the text columns into one text");
  t.honoured("label_column_name", kText, "", "The column of the label");
  t.honoured("max_seq_length", kPositiveCount, "", "Longer rows are cut to this many tokens");
  t.honoured("block_size", kPositiveCount, "", "Tokens in a row of a causal language model");
  t.honoured("max_train_samples", kPositiveCount, "", "Train on the first rows only");
  t.honoured("max_eval_samples", kPositiveCount, "", "Evaluate on the first rows only");
  t.honoured("max_predict_samples", kPositiveCount, "", "Predict for the first rows only");
  t.honoured("completion_only_loss", kBoolean, "true",
             "Rows of a prompt and a completion train on the completion only");
  t.honoured("preprocessing_num_workers", {Shape::kInteger, 0, 1024}, "",
             "Threads that tokenise; by default one for each core, up to 16");
  t.honoured("data_cache_dir", kPath, "",
             "Where tokenised rows are kept, in place of ~/.cache/shardrun/data");
  t.honoured("line_by_line", kBoolean, "false", "Each line of text is a row of a masked language model");
  t.honoured("keep_linebreaks", kBoolean, "true", "Keep the line ends of a text file");
  t.honoured("mlm_probability", {.shape = Shape::kNumber, .min = 0, .max = 1, .excludes_min = true}, "0.15",
             "The share of tokens that a masked language model predicts");
  t.honoured("train_sampling_strategy", one_of("random sequential", "group_by_length batch_rebalance"),
             "random", "The order of rows");
  t.honoured("shuffle_train_dataset", kBoolean, "false",
             "Rows are shuffled each epoch anyway; refused beside max_train_samples or sequential order");
  t.honoured("dataloader_drop_last", kBoolean, "false", "Drop an epoch's last step if it is short");
  t.honoured("seed", kSeed, "42", "Decides new weights, dropout and, without data_seed, the order of rows");
  t.honoured("data_seed", kSeed, "", "Decides the order of rows");
  t.harmless("pad_to_max_length", kBoolean, "Each batch is padded to its longest row, and padding is masked");
  t.harmless("overwrite_cache", kBoolean, "Rows are tokenised again whenever their files or settings change");
  t.harmless(
      "remove_unused_columns dataloader_pin_memory dataloader_persistent_workers "
      "dataloader_in_order",
      kBoolean, "They tune a Python data loader");
  t.harmless("dataloader_num_workers dataloader_prefetch_factor shuffle_seed", kNumber,
             "They tune a Python data loader");
  t.harmless("dataloader_multiprocessing_context length_column_name", kText,
             "They tune a Python data loader");
  t.unsupported(
      "dataset_name dataset_config_name task_name train_split_name validation_split_name test_split_name "
      "remove_splits",
      "", "Save the data set to files, and name them in train_file and validation_file");
  t.unsupported("remove_columns", "", "Choose columns with text_column_names and label_column_name");
  t.unsupported("label_names", "labels", "Choose columns with text_column_names and label_column_name");
  t.unsupported("streaming group_by_length ignore_data_skip", "false",
                "Rows come in the order that train_sampling_strategy gives");
}

DataConfig data_of(Settings& settings) {
  settings.adopt("deepspeed.dataloader_drop_last", "dataloader_drop_last");
  DataConfig data;
  choose_files(settings, data);
  data.text_column_names = split(settings.text("text_column_names"), "\n");
  if (settings.has("text_column_delimiter")) {
    data.text_column_delimiter = settings.text("text_column_delimiter");
  }
  data.label_column_name = settings.text("label_column_name");
  data.max_seq_length = settings.optional_integer("max_seq_length");
  data.block_size = settings.optional_integer("block_size");
  data.max_train_samples = settings.optional_integer("max_train_samples");
  data.max_eval_samples = settings.optional_integer("max_eval_samples");
  data.max_predict_samples = settings.optional_integer("max_predict_samples");
  data.completion_only_loss = settings.boolean("completion_only_loss");
  data.cache_folders = cache_folders(settings);
  data.threads = settings.optional_integer("preprocessing_num_workers").value_or(0);
  data.line_by_line = settings.boolean("line_by_line");
  data.keep_linebreaks = settings.boolean("keep_linebreaks");
  data.mlm_probability = settings.number("mlm_probability");
  data.shuffle = settings.text("train_sampling_strategy") == "random";
  data.drop_last = settings.boolean("dataloader_drop_last");
  data.seed = settings.integer(settings.has("data_seed") ? "data_seed" : "seed");
  if (is_set_to(settings, "shuffle_train_dataset", true) && (data.max_train_samples || !data.shuffle)) {
    throw InputError(
        "{}, which is not supported beside max_train_samples or sequential order; shuffle the file itself",
        settings.quote("shuffle_train_dataset"));
  }
  return data;
}

}  // namespace shardrun::config
