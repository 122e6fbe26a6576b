#include "runtime/config/reference.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/config/keys.h"
#include "runtime/config/resolve.h"

namespace shardrun::config {
namespace {

constexpr std::string_view kIntroduction = R"(# Every key

This page is made from the tables in `runtime/config`, against which every file is checked. To renew it, run
`SHARDRUN_UPDATE_DOCS=1 scripts/env build/cpu/tests/bin/config_test`. [jobs.md](jobs.md) has the rules.

A key is **honoured**; or **ignored**, because it cannot change the result, and named in one line at the start; or
**refused**, unless its value asks for nothing (null, empty, `"enabled": false`, or one listed here). Any other key is an
error.
)";

/// The file that a key is written in: "" for the job's own.
std::string_view document_of(std::string_view name) {
  for (const std::string_view prefix : {"deepspeed.", "accelerate_config."}) {
    if (name.starts_with(prefix)) return prefix;
  }
  return "";
}

std::string in_code(const std::vector<std::string>& words) {
  return words.empty() ? "" : fmt::format("`{}`", fmt::join(words, "`, `"));
}

/// The cells of a row after its names.
std::string cells_of(const Key& key) {
  if (key.key_class == KeyClass::kHarmless) return std::string(key.description);
  if (key.key_class == KeyClass::kUnsupported) {
    return fmt::format("{} | {}", in_code(split(key.fallback)), key.description);
  }
  const std::string refused =
      key.type.refused.empty() ? "" : fmt::format(". Refused: {}", fmt::join(split(key.type.refused), ", "));
  return fmt::format("{} | {} | {}{}", describe(key.type), in_code(split(key.fallback, "\n")),
                     key.description, refused);
}

/// Keys of one block that would have the same cells share a row.
std::string rows_of(std::string_view document, KeyClass key_class) {
  struct Row {
    std::string block;
    std::string cells;
    std::vector<std::string> names;
  };
  std::vector<Row> rows;
  for (const Key& key : key_table().keys()) {
    if (key.key_class != key_class || document_of(key.name) != document || key.type.shape == Shape::kBlock) {
      continue;
    }
    const std::string name = key.name.substr(document.size());
    const Row wanted{name.substr(0, name.rfind('.') + 1), cells_of(key)};
    auto row = std::ranges::find_if(
        rows, [&](const Row& r) { return r.block == wanted.block && r.cells == wanted.cells; });
    if (row == rows.end()) row = rows.insert(row, wanted);
    row->names.push_back(
        row->names.empty() ? name : name.substr(wanted.block.empty() ? 0 : wanted.block.size() - 1));
  }
  std::string text;
  for (const Row& row : rows) text += fmt::format("| {} | {} |\n", in_code(row.names), row.cells);
  return text;
}

std::string aliases_of(std::string_view document) {
  std::vector<std::string> pairs;
  for (const auto& [spelling, name] : key_table().aliases()) {
    const std::string old = spelling.substr(spelling.rfind('.') + 1);
    if (document_of(name) == document && !old.starts_with("fsdp_")) {
      pairs.push_back(fmt::format("`{}` for `{}`", old, name.substr(name.rfind('.') + 1)));
    }
  }
  if (document != "deepspeed.") pairs.emplace_back("the prefix `fsdp_` on any key of `fsdp_config`");
  return fmt::format("Other spellings: {}.\n", fmt::join(pairs, "; "));
}

std::string section(std::string_view title, std::string_view document) {
  return fmt::format(
      "\n## {}\n\n| Honoured | Value | Default | Meaning |\n|---|---|---|---|\n{}\n| Ignored | Why "
      "|\n|---|---|\n{}\n"
      "| Refused | Unless | Why, or what to do |\n|---|---|---|\n{}\n{}",
      title, rows_of(document, KeyClass::kHonoured), rows_of(document, KeyClass::kHarmless),
      rows_of(document, KeyClass::kUnsupported), aliases_of(document));
}

}  // namespace

std::string key_reference() {
  return std::string(kIntroduction) + section("The job", "") +
         section("A DeepSpeed configuration", "deepspeed.") +
         section("An Accelerate file", "accelerate_config.");
}

std::string job_keys_help() {
  std::string text;
  for (const Key& key : key_table().keys()) {
    if (key.key_class != KeyClass::kHonoured || key.name.find('.') != std::string::npos) continue;
    const bool lists_choices = !key.type.choices.empty();
    text += fmt::format("  --{:<29} {}{}{}\n", key.name, key.description,
                        lists_choices ? "; " + describe(key.type) : "",
                        key.fallback.empty() ? "" : fmt::format(" [{}]", key.fallback));
  }
  return text;
}

}  // namespace shardrun::config
