#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "runtime/data/rows.h"

namespace shardrun::data {

/// The bytes that each of a tokenizer's ids stands for.
class Spellings {
 public:
  /// For a folder that a Tokenizer has been made from.
  explicit Spellings(const std::filesystem::path& folder);

  /// They may be part of a character.
  const std::string& of(std::size_t id) const { return texts_.at(id); }
  /// Whether the token is found in a text as it is, and never split.
  bool is_added(std::int32_t id) const { return added_.contains(id); }
  /// By the name that a template knows it under, such as "eos_token".
  const std::map<std::string, std::string>& named_tokens() const { return named_; }

  /// The first of the rows that has a loss, on one line, with brackets around the tokens that are learnt.
  /// Long stretches lose their middle. Empty if no row has a loss.
  std::string show_a_row(const Rows& rows, RowFormat format) const;

 private:
  std::vector<std::string> texts_;
  std::set<std::int32_t> added_;
  std::map<std::string, std::string> named_;
};

}  // namespace shardrun::data
