#pragma once

#include <array>
#include <filesystem>
#include <string>

#include <nlohmann/json_fwd.hpp>

namespace shardrun::data {

inline constexpr std::array kSpecialTokenKeys{"bos_token", "eos_token", "unk_token", "sep_token",
                                              "pad_token", "cls_token", "mask_token"};

/// What a task asks of a tokenizer.
struct TokenizerOptions {
  /// For a class that marks the language of a text. Empty: the one that its files name.
  std::string language;
  /// The texts are those that a model writes. Marian splits them with a model of their own.
  bool targets = false;
  /// The texts come as words, so a byte-level class puts a space before each.
  bool words = false;
};

/// A folder's tokenizer in the form of tokenizer.json, whichever files it came in, and with the changes
/// that its class and tokenizer_config.json make to it. "added_tokens" is complete, and "settings" holds the
/// configuration: no nulls, and a plain string for each special token. "family" is the Family that applied.
nlohmann::json read_tokenizer_spec(const std::filesystem::path& folder, const TokenizerOptions& options = {});

}  // namespace shardrun::data
