#include "runtime/data/cache/key.h"

#include <ranges>
#include <set>
#include <string>

#include <fmt/ranges.h>
#include <fmt/std.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "runtime/base/files.h"
#include "runtime/base/program.h"
#include "runtime/base/python.h"
#include "runtime/data/tokenizer/files.h"

namespace shardrun::data {
namespace {

namespace fs = std::filesystem;

/// Timestamps can miss a quick change, so files are told by their content, as far as that costs little.
constexpr std::int64_t kHashedBytes = 32 << 20;

std::uint64_t hash_of(std::string_view bytes, std::uint64_t seed = 0) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

template <typename... Values>
std::string listed(const Values&... values) {
  return (fmt::format("{}\n", values) + ...);
}

int number_of(std::optional<config::Task> task) { return task ? static_cast<int>(*task) : -1; }

// The bindings name every field, so that a new one cannot be forgotten here.
std::string settings_of(const config::ChatConfig& config) {
  const auto& [assistant_only_loss, template_path, eos_token, text_field, whole_texts, length_key, date] =
      config;
  return listed(assistant_only_loss, template_path, eos_token, text_field, whole_texts, length_key);
}

std::string settings_of(const config::DataConfig& config) {
  const auto& [train, validation, test, idle_train, language_key, default_language_key, texts, delimiter,
               label, max_seq_length, block_size, max_train, max_eval, max_predict, line_by_line,
               keep_linebreaks, mlm_probability, held_out, shuffle, drop_last, seed, completion_only_loss,
               packing, label_all_tokens, entity_level_metrics, chat, seq2seq, dataset, cache_folders,
               overwrite_cache, threads] = config;
  return listed(train.paths, validation.paths, test.paths, idle_train.paths, texts, delimiter, label,
                max_seq_length, block_size, max_train, max_eval, max_predict, line_by_line, keep_linebreaks,
                label_all_tokens, seq2seq.source_prefix, seq2seq.source_lang, seq2seq.target_lang,
                seq2seq.max_target_length, seq2seq.val_max_target_length, held_out, completion_only_loss,
                packing, settings_of(chat), default_language_key.empty(), dataset.features,
                dataset.class_names);
}

std::string facts_of(const ModelFacts& model) {
  const auto& [vocabulary, positions, types, pad_token_id, tasks, saved_task, label2id, num_labels,
               new_head_allowed, features, fixed_length, features_name, label_aliases, may_grow,
               positions_after_padding, types_are_words, unsupported_class, model_type] = model;
  const auto task_numbers = tasks | std::views::transform(number_of);
  return listed(vocabulary, positions, types, task_numbers, number_of(saved_task), label2id, num_labels,
                new_head_allowed, features, fixed_length, features_name, label_aliases, may_grow,
                positions_after_padding, pad_token_id, types_are_words, unsupported_class, model_type);
}

}  // namespace

std::optional<CacheKey> cache_key(const Request& request) {
  const config::DataConfig& config = request.config;
  std::uint64_t version = 0;
  std::int64_t budget = kHashedBytes;
  // False if it is not a regular file.
  const auto add = [&](const fs::path& file, bool may_read = true) {
    struct stat status{};
    if (::stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return false;
    version = hash_of(listed(file.filename(), status.st_size), version);
    if (may_read && status.st_size <= budget) {
      budget -= status.st_size;
      version = hash_of(read_file(file), version);
    } else {
      // A copy can keep the time of modification, but not that of the change.
      const timespec changed = may_read ? status.st_ctim : timespec{};
      version = hash_of(
          listed(status.st_mtim.tv_sec, status.st_mtim.tv_nsec, changed.tv_sec, changed.tv_nsec), version);
    }
    return true;
  };
  if (!add(program_path(), false)) return std::nullopt;
  // The code that renders chats can change while the program does not.
  if (const std::optional<fs::path> package = python_package()) {
    std::error_code absent;
    const fs::directory_iterator sources(*package / "chat", absent);
    for (const fs::path& file : std::set<fs::path>(begin(sources), end(sources))) add(file);
  }
  for (const fs::path& home : {request.tokenizer_folder, fs::path(config.chat.template_path)}) {
    if (home.empty() || add(home)) continue;
    // It may name the tokenizer's class.
    add(home / "config.json");
    for (const std::string& name : tokenizer_file_names()) add(home / name);
    for (const char* name : {"default.jinja", "tool_use.jinja"}) add(home / kChatTemplateFolder / name);
  }
  for (const config::DataFiles* files :
       {&config.train_file, &config.validation_file, &config.test_file, &config.idle_train_file}) {
    for (const fs::path& file : files->paths) {
      if (!add(file)) return std::nullopt;
    }
  }
  return CacheKey{hash_of(listed(settings_of(config), number_of(request.task), facts_of(request.model),
                                 request.tokenizer_folder)),
                  version};
}

}  // namespace shardrun::data
