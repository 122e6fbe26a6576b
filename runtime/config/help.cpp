#include "runtime/config/help.h"

#include <algorithm>
#include <utility>

#include <fmt/ranges.h>

namespace shardrun::config {
namespace {

constexpr std::string_view kCommonKeys =
    "model_name_or_path train_file validation_file text_column_names label_column_name output_dir "
    "num_train_epochs per_device_train_batch_size learning_rate bf16 nproc_per_node zero_stage";

}  // namespace

std::string placeholder(const Type& type) {
  using enum Shape;
  if (type.shape == kBoolean) return "";
  if (type.shape == kInteger || type.shape == kNumber) return "N";
  return type.shape == kPath || type.shape == kFiles || type.shape == kModel ? "PATH" : "VALUE";
}

std::string help_text(const Key& key) {
  return fmt::format("{}{}{}", key.description,
                     key.type.choices.empty() ? "" : ". It takes " + describe(key.type),
                     key.fallback.empty() ? "" : fmt::format(" [{}]", key.fallback));
}

std::string wrapped(const std::string& start, std::string_view text, int width) {
  std::string lines;
  std::string line = start;
  for (const std::string& word : split(text)) {
    if (line.size() > start.size() && std::ssize(line) + std::ssize(word) >= width) {
      lines += line + '\n';
      line.assign(start.size(), ' ');
    }
    line += line.size() > start.size() ? ' ' + word : word;
  }
  return lines + line + '\n';
}

std::string help_table(const std::vector<HelpRow>& rows, int width) {
  const auto term_of = [](const HelpRow& row) {
    return fmt::format("  {}{}{}", row.name, row.value.empty() ? "" : " ", row.value);
  };
  // Longer terms stand above their text, which so keeps most of the width.
  const std::size_t widest = width < 60 ? 6 : 32;
  std::size_t column = 0;
  for (const HelpRow& row : rows) column = std::clamp(term_of(row).size() + 2, column, widest);
  std::string table;
  std::string_view heading;
  for (const HelpRow& row : rows) {
    if (row.heading != heading) table += '\n' + wrapped("", row.heading + ':', width);
    heading = row.heading;
    std::string term = term_of(row);
    if (term.size() + 2 > column) table += std::exchange(term, "") + '\n';
    table += wrapped(fmt::format("{:<{}}", term, column), row.text, width);
  }
  return table;
}

std::string job_keys_help(int width) {
  const std::vector<std::string> common = split(kCommonKeys);
  std::vector<HelpRow> rows;
  const auto add = [&](std::string_view heading, const Key& key) {
    rows.push_back({std::string(heading), "--" + key.name, placeholder(key.type), help_text(key)});
  };
  for (const std::string& name : common) add("Keys that most jobs need", *key_table().find(name));
  for (const Key& key : key_table().keys()) {
    if (key.is_listed_flag() && std::ranges::count(common, key.name) == 0) add(key.group, key);
  }
  return help_table(rows, width);
}

}  // namespace shardrun::config
