#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardrun::config {

/// The files of one part of the data, in the order of their rows.
struct DataFiles {
  std::vector<std::filesystem::path> paths;

  bool empty() const { return paths.empty(); }
  /// For messages.
  std::string string() const {
    if (paths.size() < 2) return empty() ? "" : paths[0].string();
    return paths[0].string() + " and " + std::to_string(paths.size() - 1) + " more";
  }
  bool operator==(const std::filesystem::path& only) const { return string() == only.string(); }
};

/// A data set on the hub or in a folder. Until a worker has found its files, each part of the job that it
/// fills has a description in place of a path, such as "the train split of stanfordnlp/imdb".
struct HubDataset {
  /// An absolute path or a hub id. Empty if there is none.
  std::string name;
  std::string config_name;
  std::string revision = "main";
  /// One of GLUE's tasks, or empty.
  std::string glue_task;
  /// These three are empty for a part that the job does not take from the data set.
  std::string train_split;
  /// The first of them that exists is evaluated.
  std::vector<std::string> validation_splits;
  std::string test_split;
  /// The columns as the data set's card describes them, in the form of Record::features. It may be empty.
  std::string features;
  /// The names of the classes 0, 1 and so on, for files that do not name them.
  std::vector<std::string> class_names;
};

struct ChatConfig {
  bool assistant_only_loss = false;
  /// A Jinja file, or a model whose tokenizer has a template. Empty: the model's own template.
  std::string template_path;
  /// Empty: the tokenizer's own.
  std::string eos_token;
  /// The column of the text, unless the rows are chats or have completions. Empty: it is inferred.
  std::string text_field;
  /// As in TRL, a causal model's texts are not joined into blocks. Each is a row, and ends with the EOS
  /// token.
  bool whole_texts = false;
  /// The key that gave `max_seq_length`, if it has another name.
  std::string length_key;
  /// What a template prints for today, as YYYY-MM-DD. Empty: the local date.
  std::string date;
};

struct Seq2SeqConfig {
  /// Goes before each source text.
  std::string source_prefix;
  std::string source_lang;
  std::string target_lang;
  /// The token that generation writes first. Empty: that of target_lang, if the tokenizer has languages.
  std::string forced_bos_token;
  /// For training, and for the other rows.
  std::optional<std::int64_t> max_target_length;
  std::optional<std::int64_t> val_max_target_length;
  bool predict_with_generate = false;
  std::optional<std::int64_t> generation_max_length;
  std::int64_t num_beams = 1;
};

struct DataConfig {
  /// Any may be empty, not all.
  DataFiles train_file;
  DataFiles validation_file;
  DataFiles test_file;
  /// The train_file of a job that does not train. It may still give rows to hold out, and classes.
  DataFiles idle_train_file;
  /// "--block_size is 8": the first of the job's keys that only language models have. Empty if it has none.
  std::string language_key;
  /// The same for a switch at its default value, which is too weak to decide the task.
  std::string default_language_key;
  /// Empty: inferred as the example scripts do.
  std::vector<std::string> text_column_names;
  /// Set: the text columns are joined with it into one text. Unset: two columns are a pair.
  std::optional<std::string> text_column_delimiter;
  std::string label_column_name;
  std::optional<std::int64_t> max_seq_length;
  std::optional<std::int64_t> block_size;
  std::optional<std::int64_t> max_train_samples;
  std::optional<std::int64_t> max_eval_samples;
  std::optional<std::int64_t> max_predict_samples;
  bool line_by_line = false;
  /// Unset counts as true.
  std::optional<bool> keep_linebreaks;
  double mlm_probability = 0.15;
  /// Language models without a validation file hold out this much of the training file. It is 0 in a job
  /// that does not ask for evaluation.
  double validation_split_percentage = 5;
  bool shuffle = true;
  bool drop_last = false;
  std::uint64_t seed = 42;
  /// Rows of a prompt and a completion: the prompt's tokens have no labels. Unset counts as true.
  std::optional<bool> completion_only_loss;
  /// A sample is as many whole rows as fit in `max_seq_length` tokens. They do not attend to each other.
  bool packing = false;
  /// Token classification: every token of a word gets its label, and not only the first.
  bool label_all_tokens = false;
  /// Token classification: an evaluation also scores each type of entity.
  bool entity_level_metrics = false;
  ChatConfig chat;
  Seq2SeqConfig seq2seq;
  HubDataset dataset;
  /// Tokenised rows are kept in the first of these folders that can hold them.
  std::vector<std::filesystem::path> cache_folders;
  bool overwrite_cache = false;
  /// The threads that tokenise. 0: one for each core.
  std::int64_t threads = 0;
};

}  // namespace shardrun::config
