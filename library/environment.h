#pragma once

#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>

#include "runtime/base/error.h"

namespace shardrun::library {

/// Empty if it is not set.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline std::optional<int> integer_variable(const char* name) {
  const std::string text = variable(name);
  if (text.empty()) return std::nullopt;
  int value = -1;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (failure != std::errc() || end != text.data() + text.size() || value < 0) {
    throw InputError("{} is '{}', but it must be an integer from 0", name, text);
  }
  return value;
}

}  // namespace shardrun::library
