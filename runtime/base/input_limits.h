#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

// Limits on the JSON of models, tokenizers and weights; docs/data.md states them. Past one, the functions
// here throw InputError.

namespace shardrun {

inline constexpr std::size_t kMaxJsonBytes = 128 << 20;
inline constexpr int kMaxNesting = 100;
/// A parsed value takes up to 100 bytes, for as few as two of text.
inline constexpr std::size_t kMaxJsonValues = 1 << 23;

struct JsonExtent {
  /// Up to the closing bracket, or to a line end inside a string; npos if the text ends first.
  std::size_t bytes = std::string_view::npos;
  /// An empty list or object counts as holding one.
  std::size_t values = 0;
  bool too_deep = false;
};

/// Finds the end of the first object or array without building it; a parser judges what is in it.
JsonExtent json_extent(std::string_view text);

/// Looks at text before a parser builds it. `name` begins the message.
void check_json_limits(std::string_view text, std::string_view name, std::size_t max_values = kMaxJsonValues);

/// Reads a JSON file and checks it against the limits, without parsing it.
std::string read_json_file(const std::filesystem::path& path);

}  // namespace shardrun
