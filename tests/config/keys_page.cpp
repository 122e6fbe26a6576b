#include "tests/config/keys_page.h"

#include <algorithm>
#include <cmath>
#include <span>

#include <fmt/ranges.h>

#include "runtime/config/keys.h"

namespace shardrun::config {
namespace {

constexpr std::string_view kPage = R"(# Keys

<!-- Generated from runtime/config/*_keys.cpp: SHARDRUN_UPDATE_DOCS=1 scripts/env build/cpu/tests/bin/config_test -->

This page lists every key of [a job](#job-keys), [a DeepSpeed file](#deepspeed-keys) and [an Accelerate file](#accelerate-keys).
[jobs.md](jobs.md) explains how to write them, and which one wins.

- An **ignored** key cannot change the result. The job names it in one line when it starts.
- A **refused** key is an error, unless it is null, empty, `"enabled": false`, or has a value listed for it here.
- A key that is not on this page is an error.

A name that begins with a dot is in the same block as the name before it. The value *files* is a path, a pattern or a list of them.
A *model* is a folder or a hub id, a *list* has names divided by commas, and an *object* may also be the path of a file that holds it.
Counts of steps and rows go up to 2e9.

## Job keys

Each key without a dot is also a flag, such as `--learning_rate 3e-5`. Any key of `fsdp_config` may have the prefix `fsdp_`.
{}
## DeepSpeed keys

A key may leave out its prefix `stage3_`, and the block `bf16` may be named `bfloat16`. The whole `zero_optimization` block may be true for stage 1, or false for stage 0.
Below stage 3, `offload_param` has no effect. In Python, `dataloader_drop_last` applies to the loader that `initialize` returns.
{}
## Accelerate keys

The file's `fsdp_config` block takes the same keys as [the job's](#settings-written-for-other-trainers).
{})";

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

std::string brief(const Type& type) {
  static const std::map<Shape, std::string> kNouns = {
      {Shape::kAny, "any"},       {Shape::kBoolean, "boolean"},  {Shape::kInteger, "integer"},
      {Shape::kNumber, "number"}, {Shape::kPair, "two numbers"}, {Shape::kText, "text"},
      {Shape::kPath, "path"},     {Shape::kFiles, "files"},      {Shape::kModel, "model"},
      {Shape::kList, "list"},     {Shape::kDocument, "object"}};
  if (!type.choices.empty())
    return (type.shape == Shape::kChoices ? "any of " : "") + in_code(split(type.choices));
  const std::string& noun = kNouns.at(type.shape);
  if (type.min <= -kMaxCount) return noun;
  if (std::isinf(type.max) || type.max == kMaxCount)
    return fmt::format("{} {} {}", noun, type.excludes_min ? ">" : "≥", type.min);
  return fmt::format("{} in {}{}, {:g}{}", noun, type.excludes_min ? '(' : '[', type.min, type.max,
                     type.excludes_max ? ')' : ']');
}

struct Row {
  std::string heading;
  /// These two are what follows the keys' names.
  std::string columns;
  std::string cells;
  std::vector<const Key*> keys;
};

Row row_of(const Key& key, std::string_view kind) {
  if (key.key_class == KeyClass::kHarmless)
    return {fmt::format("Ignored {} keys", kind), "Why", fmt::format("{}.", key.description)};
  if (key.key_class == KeyClass::kUnsupported) {
    return {fmt::format("Refused {} keys", kind), "Unless it is | Why, or what to do",
            fmt::format("{} | {}.", in_code(split(key.fallback)), key.description)};
  }
  const std::string fallback = in_code(split(key.fallback, "\n"));
  if (!key.job_key.empty()) {
    const bool own_default = !key.fallback.empty() && key.fallback != key_table().find(key.job_key)->fallback;
    return {fmt::format("{}'s names for job keys", kind), "Job key",
            in_code({key.job_key}) + (own_default ? ", but the default is " + fallback : "")};
  }
  const std::vector<std::string> refused = split(key.type.refused);
  return {std::string(key.group), "Value | Default | Meaning",
          fmt::format("{} | {} | {}.{}", brief(key.type), fallback, key.description,
                      refused.empty() ? "" : fmt::format(" It refuses {}.", fmt::join(refused, ", ")))};
}

/// Keys that would have the same cells share a row.
std::vector<Row> rows_of(std::string_view document, std::string_view kind) {
  std::vector<Row> rows;
  for (const KeyClass key_class : {KeyClass::kHonoured, KeyClass::kHarmless, KeyClass::kUnsupported}) {
    for (const Key& key : key_table().keys()) {
      if (key.key_class != key_class || document_of(key.name) != document) continue;
      if (key.type.shape == Shape::kBlock || key.name.starts_with("accelerate_config.fsdp_config.")) continue;
      const Row wanted = row_of(key, kind);
      auto row = std::ranges::find(rows, wanted.cells, &Row::cells);
      if (row == rows.end()) row = rows.insert(row, wanted);
      row->keys.push_back(&key);
    }
  }
  return rows;
}

std::string parent_of(const Key* key) { return key->name.substr(0, key->name.rfind('.') + 1); }

/// Those that the page has no general rule for.
std::string other_spellings(const Key& key) {
  std::vector<std::string> others;
  for (const auto& [spelling, name] : key_table().aliases()) {
    const std::string other = spelling.substr(spelling.rfind('.') + 1);
    if (name == key.name && !other.starts_with("fsdp_") && !name.ends_with("stage3_" + other))
      others.push_back(other);
  }
  return others.empty() ? "" : " (or " + in_code(others) + ")";
}

std::string table_of(std::span<const Row> rows, std::string_view document) {
  const std::string first = parent_of(rows[0].keys[0]);
  const bool one_block = first != document && std::ranges::all_of(rows, [&](const Row& row) {
                           return std::ranges::count(row.keys, first, parent_of) == std::ssize(row.keys);
                         });
  const std::size_t skipped = one_block ? first.size() : document.size();
  const std::string place =
      one_block ? " in " + in_code({first.substr(document.size(), skipped - document.size() - 1)}) : "";
  std::string text =
      fmt::format("\n### {}\n\n| Key{} | {} |\n|---|---|", rows[0].heading, place, rows[0].columns);
  for (auto more = std::ranges::count(rows[0].columns, '|'); more > 0; --more) text += "---|";
  for (const Row& row : rows) {
    std::vector<std::string> names;
    std::string block;
    for (const Key* key : row.keys) {
      const bool continues = parent_of(key) == block && block.size() > skipped;
      block = parent_of(key);
      names.push_back(in_code({key->name.substr(continues ? block.size() - 1 : skipped)}) +
                      other_spellings(*key));
    }
    text += fmt::format("\n| {} | {} |", fmt::join(names, ", "), row.cells);
  }
  return text + '\n';
}

std::string tables_of(std::string_view document, std::string_view kind) {
  const std::vector<Row> rows = rows_of(document, kind);
  std::string text;
  for (auto first = rows.begin(); first != rows.end();) {
    const auto last =
        std::find_if(first, rows.end(), [&](const Row& row) { return row.heading != first->heading; });
    text += table_of({first, last}, document);
    first = last;
  }
  return text;
}

}  // namespace

std::string key_reference() {
  return fmt::format(kPage, tables_of("", "job"), tables_of("deepspeed.", "DeepSpeed"),
                     tables_of("accelerate_config.", "Accelerate"));
}

}  // namespace shardrun::config
