#pragma once

#include <string_view>

#include "runtime/base/input_limits.h"

namespace shardrun {

struct JsonExtent {
  /// Up to the closing bracket, or to a line end inside a string; npos if the text ends first.
  std::size_t bytes = std::string_view::npos;
  /// An empty list or object counts as holding one.
  std::size_t values = 0;
  bool too_deep = false;
};

/// Finds the end of the first object or array without building it; a parser judges what is in it.
inline JsonExtent json_extent(std::string_view text) {
  int depth = 0;
  std::size_t values = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\n') return {.bytes = at, .values = values};
      if (c == '\\') ++at;
    } else if (c == ',') {
      ++values;
    } else if (c == '{' || c == '[') {
      ++values;
      if (++depth > kMaxNesting) return {.bytes = at, .values = values, .too_deep = true};
    } else if ((c == '}' || c == ']') && --depth == 0) {
      return {.bytes = at + 1, .values = values};
    }
  }
  return {.values = values};
}

}  // namespace shardrun
