#include "worker/train/predictions.h"

#include <algorithm>
#include <cmath>

#include <fcntl.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include "runtime/data/lists/generation.h"

namespace shardrun::worker {
namespace {

using config::Task;

/// A row's answer as the example script writes it, and as members of a JSON object.
struct Answer {
  std::string plain;
  std::string members;
};

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string json_number(float number) { return std::isfinite(number) ? fmt::to_string(number) : "null"; }

/// Whether a spreadsheet would compute it. A number such as -1, or a sign alone, is safe.
bool looks_like_formula(const std::string& text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  return first != std::string::npos && std::string_view("=+-@").find(text[first]) != std::string_view::npos &&
         text.find_first_not_of(text[first] == '=' ? "" : "0123456789.", first + 1) != std::string::npos;
}

std::string as_cell(const std::string& name) {
  std::string text = looks_like_formula(name) ? '\'' + name : name;
  if (text.find_first_of("\t\r\n\"") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

/// As Python prints a string in a list.
std::string python_string(const std::string& text) {
  const char quote = text.find('\'') != std::string::npos && text.find('"') == std::string::npos ? '"' : '\'';
  std::string printed(1, quote);
  for (const char letter : text) {
    if (letter == quote || letter == '\\' || letter == '\n' || letter == '\t') printed += '\\';
    printed += letter == '\n' ? 'n' : letter == '\t' ? 't' : letter;
  }
  return printed + quote;
}

std::vector<Answer> number_answers(const at::Tensor& logits) {
  std::vector<Answer> answers;
  for (const float number : values_of<float>(logits))
    answers.push_back({fmt::to_string(number), "\"prediction\": " + json_number(number)});
  return answers;
}

std::vector<Answer> class_answers(const data::Data& data, const at::Tensor& logits) {
  const bool several = data.task == Task::kMultiLabel;
  const std::vector<std::string>& names = data.label_names;
  std::vector<std::string> keys;
  std::ranges::transform(names, std::back_inserter(keys), json_string);
  const at::Tensor wide = logits.to(at::kFloat);
  const std::vector<float> scores = values_of<float>(wide);
  const std::vector<float> probabilities = values_of<float>(several ? wide.sigmoid() : wide.softmax(1));
  const std::vector<std::int64_t> best = values_of<std::int64_t>(wide.argmax(1));
  std::vector<Answer> answers;
  for (std::size_t row = 0; row < best.size(); ++row) {
    std::vector<std::string> members;
    std::vector<std::string> printed;
    std::vector<std::string> chosen;
    for (std::size_t id = 0, cell = row * names.size(); id < names.size(); ++id, ++cell) {
      members.push_back(keys[id] + ": " + json_number(probabilities[cell]));
      if (!several || !(scores[cell] > 0)) continue;
      printed.push_back(python_string(names[id]));
      chosen.push_back(keys[id]);
    }
    answers.push_back({several ? fmt::format("[{}]", fmt::join(printed, ", ")) : as_cell(names.at(best[row])),
                       fmt::format(R"("prediction": {}, "probabilities": {{{}}})",
                                   several ? fmt::format("[{}]", fmt::join(chosen, ", ")) : keys[best[row]],
                                   fmt::join(members, ", "))});
  }
  return answers;
}

/// A word without tokens keeps its place, so that the later tags stay with their words.
std::vector<Answer> word_answers(const data::Data& data, const data::Batch& batch, const at::Tensor& logits) {
  std::vector<float> probabilities;
  std::vector<std::int64_t> best;
  if (batch.loss_terms > 0) {
    probabilities = values_of<float>(logits.to(at::kFloat).softmax(1).amax(1));
    best = values_of<std::int64_t>(logits.argmax(1));
  }
  std::vector<Answer> answers;
  std::size_t term = 0;
  for (std::int64_t row = 0; row < batch.rows; ++row) {
    std::vector<std::string> plain;
    std::vector<std::string> tags;
    std::vector<std::string> numbers;
    for (const std::int64_t word : std::span(batch.labels).subspan(row * batch.length, batch.length)) {
      if (word == data::kNoLabel) continue;
      plain.resize(word, "_");
      tags.resize(word, "null");
      numbers.resize(word, "null");
      plain.push_back(data.label_names.at(best.at(term)));
      tags.push_back(json_string(plain.back()));
      numbers.push_back(json_number(probabilities[term++]));
    }
    answers.push_back({fmt::to_string(fmt::join(plain, " ")),
                       fmt::format(R"("prediction": [{}], "probabilities": [{}])", fmt::join(tags, ", "),
                                   fmt::join(numbers, ", "))});
  }
  return answers;
}

std::vector<Answer> text_answers(const data::GenerationPlan& plan, const Generated& generated) {
  std::vector<Answer> answers;
  for (const std::vector<std::int64_t>& ids : generated) {
    std::string text =
        plan.detokenizer ? plan.detokenizer->decode(ids, /*tidy=*/true) : fmt::to_string(fmt::join(ids, " "));
    const std::string json = plan.detokenizer ? json_string(text) : fmt::format("{}", ids);
    std::ranges::replace_if(text, [](char c) { return c == '\n' || c == '\r'; }, ' ');
    answers.push_back({std::move(text), "\"prediction\": " + json});
  }
  return answers;
}

/// With a comma after it, or empty.
std::string id_member(const data::RowIds& ids, std::int64_t row) {
  if (ids.column.empty()) return "";
  const std::string& id = ids.values[row];
  return fmt::format("{}: {}, ", json_string(ids.column == "index" ? "id" : ids.column),
                     id.empty()    ? "null"
                     : ids.numbers ? id
                                   : json_string(id));
}

const char* script_file_of(Task task) {
  if (task == Task::kSeq2Seq) return "generated_predictions.txt";
  return task == Task::kTokenClassification ? "predictions.txt" : "predict_results.txt";
}

File open_draft(const std::filesystem::path& path) {
  return {fmt::format("{}.{}.partial", path.string(), ::getpid()), O_WRONLY | O_CREAT | O_TRUNC};
}

}  // namespace

PredictionTexts describe_predictions(const data::Data& data, std::int64_t first_row, const data::Batch& batch,
                                     const at::Tensor& logits, const Generated& generated) {
  const Task task = data.task;
  PredictionTexts texts;
  auto& [plain, objects] = texts;
  std::int64_t row = first_row;
  for (const Answer& answer : task == Task::kSeq2Seq               ? text_answers(*data.generation, generated)
                              : task == Task::kTokenClassification ? word_answers(data, batch, logits)
                              : task == Task::kRegression          ? number_answers(logits)
                                                                   : class_answers(data, logits)) {
    if (task == Task::kSeq2Seq) {
      plain += (row > 0 ? "\n" : "") + answer.plain;
    } else if (task == Task::kTokenClassification) {
      plain += answer.plain + '\n';
    } else {
      plain += fmt::format("{}{}\t{}\n", row == 0 ? "index\tprediction\n" : "", row, answer.plain);
    }
    objects += fmt::format("{{\"index\": {}, {}{}}}\n", row, id_member(data.test_ids, row), answer.members);
    ++row;
  }
  return texts;
}

PredictionFiles::PredictionFiles(const std::filesystem::path& folder, Task task, const std::string& suffix)
    : paths_{folder / (std::filesystem::path(script_file_of(task)).stem().string() + suffix + ".txt"),
             folder / ("predict_results" + suffix + ".jsonl")},
      drafts_{open_draft(paths_[0]), open_draft(paths_[1])} {}

PredictionFiles::~PredictionFiles() {
  for (const File& draft : drafts_) ::unlink(draft.path().c_str());
}

void PredictionFiles::append(const PredictionTexts& texts) {
  for (std::size_t i = 0; i < texts.size(); ++i)
    drafts_[i].write_at(drafts_[i].size(), std::as_bytes(std::span(texts[i])));
}

void PredictionFiles::publish() {
  for (std::size_t i = 0; i < paths_.size(); ++i) {
    drafts_[i].sync();
    if (::rename(drafts_[i].path().c_str(), paths_[i].c_str()) != 0) drafts_[i].fail("rename");
  }
  sync_folder(paths_[0].parent_path());
}

}  // namespace shardrun::worker
