#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/model_folder.h"

namespace shardrun::data {

inline constexpr const char* kChatTemplateFile = "chat_template.jinja";

/// The files of a tokenizer that a model's folder may hold at its top.
std::vector<std::string> tokenizer_file_names();
/// Whether the folder has tokenizer.json, or all the older files of one vocabulary.
bool has_vocabulary(const std::filesystem::path& folder);
/// For a file in kChatTemplateFolder.
bool is_chat_template(const std::filesystem::path& name);

/// What the model that a tokenizer is exported with needs of it.
struct TokenizerUse {
  /// The exported config.json, which has a say in the class that AutoTokenizer chooses.
  std::string config_json;
  /// 0 if unknown.
  std::int64_t vocab_size = 0;
  /// The user tokenised the rows, so a class that we do not know was not replaced in training.
  bool ready_rows = false;
  /// The model would act on token types, and was trained without them.
  bool drop_token_types = false;
  bool pad_on_the_right = false;
  /// As in TokenizerOptions, for the texts that the model reads.
  bool words = false;
  std::string language;
  std::string target_language;
  /// Set for a model that needs a pad token and cannot take just any.
  std::function<bool(std::int64_t id)> may_pad;
  /// The first to try if the tokenizer's own pad token will not do.
  std::optional<std::int64_t> usual_pad;
  /// Unless they are empty, these replace the tokenizer's own.
  std::string chat_template;
  std::string eos_token;
};

struct ExportedTokenizer {
  /// Each is unset if the tokenizer has no such token, or the model no row for it.
  struct Ids {
    std::optional<std::int64_t> bos;
    std::optional<std::int64_t> eos;
    std::optional<std::int64_t> pad;
  };

  /// By name, with the subfolder if there is one.
  std::map<std::string, std::string> files;
  /// Unset if the folder has no tokenizer that we can read, as a job on ready rows needs none.
  std::optional<Ids> ids;
};

/// The folder's files, changed only where AutoTokenizer would otherwise not encode as our Tokenizer does.
ExportedTokenizer export_tokenizer(const std::filesystem::path& folder, const TokenizerUse& use);

}  // namespace shardrun::data
