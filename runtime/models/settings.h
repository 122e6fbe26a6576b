#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "runtime/base/error.h"

namespace shardrun::models {

/// A config.json asks for something that the built-in models lack, and that transformers may have.
class NotBuiltIn : public InputError {
 public:
  using InputError::InputError;
};

/// The fields of a config.json, read with their types and ranges checked. A bad one is an InputError.
class Settings {
 public:
  /// `source` names the file in messages. `asked`, if given, gets the key of each field that is looked at.
  Settings(nlohmann::json fields, std::string source, std::set<std::string>* asked = nullptr);

  /// The fields of the object under `key`; none if that is absent or null.
  Settings section(const std::string& key) const;
  bool empty() const;

  /// Whether the field is there and not null.
  bool has(const std::string& key) const;
  bool flag(const std::string& key) const;
  std::string text(const std::string& key) const;
  /// Some of `known`: a list, a string with "|" between them in either case, or null for none.
  std::vector<std::string> words(const std::string& key, const std::vector<std::string>& known) const;
  std::int64_t integer(const std::string& key, std::int64_t least, std::int64_t most) const;
  /// A positive integer.
  std::int64_t size(const std::string& key) const;
  std::int64_t layer_count(const std::string& key) const;
  /// A size that divides the one under `width_key`.
  std::int64_t divisor(const std::string& key, const std::string& width_key) const;
  /// Not negative.
  double number(const std::string& key) const;
  double positive(const std::string& key) const;
  double probability(const std::string& key) const;

  /// The deviation of new weights; as in transformers, an initializer_range of 0 means 0.02.
  double deviation() const;
  /// The row of the word embedding that pad_token_id stands for; a negative id counts from the end.
  std::optional<std::int64_t> padding_row() const;
  /// pad_token_id where it is only compared with tokens, so that it need not be in the vocabulary.
  std::optional<std::int64_t> pad_token() const;

  /// Throws "SOURCE: KEY is VALUE; ADVICE".
  [[noreturn]] void reject(const std::string& key, std::string_view advice) const;
  /// The same, as NotBuiltIn.
  [[noreturn]] void lack(const std::string& key, std::string_view advice) const;

 private:
  std::string complaint(const std::string& key, std::string_view advice) const;
  const nlohmann::json& field(const std::string& key) const;

  std::shared_ptr<const nlohmann::json> fields_;
  std::string source_;
  std::set<std::string>* asked_;
  /// What a section's keys start with in messages.
  std::string prefix_;
};

}  // namespace shardrun::models
