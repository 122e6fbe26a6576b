// Lets the Python tests compare runtime/data with the libraries that it must agree with. It reads one JSON
// request from standard input, and writes one JSON answer.

#include <fstream>
#include <iostream>
#include <numeric>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/data/dataset.h"
#include "runtime/data/lists/generation.h"
#include "runtime/data/scores/entities.h"
#include "runtime/data/scores/text_scores.h"
#include "runtime/data/tokenizer/tokenizer.h"

namespace shardrun::data {
namespace {

using Json = nlohmann::json;
using config::Task;

constexpr std::array<std::pair<const char*, Task>, 7> kTasks{
    {{"classification", Task::kClassification},
     {"regression", Task::kRegression},
     {"causal_lm", Task::kCausalLm},
     {"masked_lm", Task::kMaskedLm},
     {"seq2seq", Task::kSeq2Seq},
     {"token_classification", Task::kTokenClassification},
     {"multi_label", Task::kMultiLabel}}};

template <typename Value>
std::optional<Value> maybe(const Json& object, const char* key) {
  if (!object.contains(key) || object[key].is_null()) return std::nullopt;
  return object[key].get<Value>();
}

std::optional<Task> task_named(const std::optional<std::string>& name) {
  for (const auto& [known, task] : kTasks) {
    if (name == known) return task;
  }
  return std::nullopt;
}

Json tokenise(const Json& request) {
  Tokenizer tokenizer(request.at("tokenizer").get<std::string>());
  Json answer{{"ids", Json::array()}, {"types", Json::array()}};
  for (const Json& text : request.at("texts")) {
    const std::string first = text.is_array() ? text[0] : text;
    const auto second = text.is_array() ? std::optional(text[1].get<std::string>()) : std::nullopt;
    std::vector<Token> tokens;
    tokenizer.encode(first, second, maybe<std::int64_t>(request, "max_length"), tokens);
    std::vector<int> ids;
    std::vector<int> types;
    for (const Token token : tokens) {
      ids.push_back(token.id);
      types.push_back(token.type);
    }
    answer["ids"].push_back(ids);
    answer["types"].push_back(types);
  }
  return answer;
}

Json decode(const Json& request) {
  const Detokenizer detokenizer(read_tokenizer_spec(request.at("tokenizer").get<std::string>()));
  Json texts = Json::array();
  for (const Json& ids : request.at("decode"))
    texts.push_back(detokenizer.decode(ids.get<std::vector<std::int64_t>>(), request.value("tidy", false)));
  return texts;
}

/// Each item is a prediction and its target.
Json score(const Json& request) {
  TextScores scores;
  for (const Json& pair : request.at("score"))
    scores.add(pair[0].get<std::string>(), pair[1].get<std::string>());
  return scores.results();
}

Json find_entities(const Json& request) {
  const EntityFinder finder(request.at("classes").get<std::vector<std::string>>());
  Json rows = Json::array();
  for (const Json& row : request.at("entities")) {
    Json& found = rows.emplace_back(Json::array());
    for (const auto& [type, begin, end] : finder.find(row.get<std::vector<std::int64_t>>()))
      found.push_back({finder.types()[type], begin, end});
  }
  return rows;
}

config::DataFiles files_of(const Json& job, const char* key) {
  if (!job.contains(key)) return {};
  const std::vector<std::string> paths = job[key].is_array() ? job[key] : Json::array({job[key]});
  return {{paths.begin(), paths.end()}};
}

config::DataConfig config_of(const Json& job) {
  return {.train_file = files_of(job, "train_file"),
          .validation_file = files_of(job, "validation_file"),
          .test_file = files_of(job, "test_file"),
          .idle_train_file = files_of(job, "idle_train_file"),
          .language_key = job.value("language_key", ""),
          .default_language_key = job.value("default_language_key", ""),
          .text_column_names = job.value("text_column_names", std::vector<std::string>()),
          .text_column_delimiter = maybe<std::string>(job, "text_column_delimiter"),
          .label_column_name = job.value("label_column_name", ""),
          .max_seq_length = maybe<std::int64_t>(job, "max_seq_length"),
          .block_size = maybe<std::int64_t>(job, "block_size"),
          .max_train_samples = maybe<std::int64_t>(job, "max_train_samples"),
          .max_eval_samples = maybe<std::int64_t>(job, "max_eval_samples"),
          .max_predict_samples = maybe<std::int64_t>(job, "max_predict_samples"),
          .line_by_line = job.value("line_by_line", false),
          .keep_linebreaks = maybe<bool>(job, "keep_linebreaks"),
          .mlm_probability = job.value("mlm_probability", 0.15),
          .validation_split_percentage = job.value("validation_split_percentage", 0.0),
          .completion_only_loss = maybe<bool>(job, "completion_only_loss"),
          .packing = job.value("packing", false),
          .label_all_tokens = job.value("label_all_tokens", false),
          .chat = config::ChatConfig{.assistant_only_loss = job.value("assistant_only_loss", false),
                                     .template_path = job.value("chat_template_path", ""),
                                     .eos_token = job.value("eos_token", ""),
                                     .text_field = job.value("dataset_text_field", ""),
                                     .whole_texts = job.value("whole_texts", false),
                                     .date = job.value("date", "")},
          .seq2seq = config::Seq2SeqConfig{.source_prefix = job.value("source_prefix", ""),
                                           .source_lang = job.value("source_lang", ""),
                                           .target_lang = job.value("target_lang", ""),
                                           .max_target_length = maybe<std::int64_t>(job, "max_target_length"),
                                           .val_max_target_length =
                                               maybe<std::int64_t>(job, "val_max_target_length")},
          .cache_folders = files_of(job, "cache").paths,
          .overwrite_cache = job.value("overwrite_cache", false),
          .threads = job.value("threads", 2)};
}

ModelFacts facts_of(const Json& model) {
  ModelFacts facts{.vocab_size = model.at("vocab_size"),
                   .max_positions = model.at("max_positions"),
                   .type_vocab_size = model.value("type_vocab_size", 0),
                   .pad_token_id = maybe<std::int64_t>(model, "pad_token_id"),
                   .saved_task = task_named(maybe<std::string>(model, "saved_task")),
                   .label2id = model.value("label2id", std::map<std::string, std::int64_t>()),
                   .num_labels = maybe<std::int64_t>(model, "num_labels"),
                   .new_head_allowed = model.value("new_head_allowed", false),
                   .features = model.value("features", 0),
                   .fixed_length = model.value("fixed_length", 0),
                   .features_name = model.value("features_name", ""),
                   .label_aliases = model.value("label_aliases", std::map<std::string, std::int64_t>()),
                   .may_grow = model.value("may_grow", false),
                   .positions_after_padding = model.value("positions_after_padding", false),
                   .types_are_words = model.value("types_are_words", false),
                   .unsupported_class = model.value("unsupported_class", ""),
                   .model_type = model.value("model_type", "")};
  for (const Json& name : model.at("tasks")) facts.tasks.push_back(*task_named(name.get<std::string>()));
  return facts;
}

/// Reads that many rows, from all over the data, without keeping them.
Json walk(const Dataset& dataset, std::int64_t count) {
  std::int64_t tokens = 0;
  for (std::int64_t i = 0; i < count; ++i)
    tokens += dataset.batch(std::array{i * dataset.size() / count}, 0).tokens;
  return {{"rows", dataset.size()}, {"tokens", tokens}, {"fingerprint", dataset.fingerprint()}};
}

std::int64_t own_figure(const std::string& file, std::string_view name) {
  std::ifstream words("/proc/self/" + file);
  std::int64_t figure = 0;
  for (std::string word; words >> word;) {
    if (word == name && words >> figure) break;
  }
  return figure;
}

/// The rows asked for, or all, as one batch.
Json describe(const Dataset* dataset, const Json& request) {
  if (dataset == nullptr) return nullptr;
  if (request.contains("walk")) return walk(*dataset, request["walk"]);
  std::vector<std::int64_t> rows(dataset->size());
  std::iota(rows.begin(), rows.end(), 0);
  const Batch batch = dataset->batch(request.value("rows", rows), request.value("seed", 0));
  return {{"length", batch.length},
          {"samples", dataset->size()},
          {"input_ids", batch.input_ids},
          {"attention_mask", batch.attention_mask},
          {"token_type_ids", batch.token_type_ids},
          {"labels", batch.labels},
          {"target_length", batch.target_length},
          {"targets", batch.targets},
          {"features", batch.features},
          {"feature_count", batch.feature_count},
          {"loss_terms", batch.loss_terms},
          {"tokens", batch.tokens},
          {"max_length", dataset->max_length()},
          {"fingerprint", dataset->fingerprint()}};
}

Json load_data(const Json& request) {
  std::vector<std::string> notes;
  std::vector<Json> reports;
  const Progress progress = [&](std::string_view what, std::int64_t done, std::int64_t total) {
    reports.push_back({what, done, total});
  };
  const Data data =
      load(config_of(request), task_named(maybe<std::string>(request, "task")), facts_of(request.at("model")),
           request.value("tokenizer", ""), progress, [&](const std::string& line) { notes.push_back(line); });
  return {{"task", std::ranges::find(kTasks, data.task, &decltype(kTasks)::value_type::second)->first},
          {"label_names", data.label_names},
          {"vocab_size", data.vocab_size},
          {"notes", notes},
          {"stop_ids", data.chat.stop_ids},
          {"train", describe(data.train.get(), request)},
          {"validation", describe(data.validation.get(), request)},
          {"test", describe(data.test.get(), request)},
          {"test_ids", data.test_ids.values},
          {"start_id", data.generation ? data.generation->start_id.value_or(-1) : -1},
          {"forced_first_id", data.generation ? data.generation->forced_first_id.value_or(-1) : -1},
          {"progress", reports},
          {"bytes_written", own_figure("io", "wchar:")},
          {"peak_bytes", own_figure("status", "VmHWM:") << 10}};
}

Json respond(const Json& request) {
  if (request.contains("texts")) return tokenise(request);
  if (request.contains("decode")) return decode(request);
  if (request.contains("score")) return score(request);
  return request.contains("entities") ? find_entities(request) : load_data(request);
}

}  // namespace
}  // namespace shardrun::data

int main() {
  std::ios::sync_with_stdio(false);
  const nlohmann::json request = nlohmann::json::parse(std::cin);
  try {
    std::cout << shardrun::data::respond(request);
    return 0;
  } catch (const shardrun::InputError& error) {
    std::cerr << error.what() << '\n';
    return 2;
  } catch (const shardrun::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
