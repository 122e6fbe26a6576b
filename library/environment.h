#pragma once

#include <cstdlib>
#include <optional>
#include <string>

#include "runtime/base/error.h"
#include "runtime/base/numbers.h"

namespace shardrun::library {

/// Empty if it is not set.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline std::optional<int> integer_variable(const char* name) {
  const std::string text = variable(name);
  if (text.empty()) return std::nullopt;
  const auto value = to_number<int>(text);
  if (!value || *value < 0) throw InputError("{} is '{}', but it must be an integer from 0", name, text);
  return value;
}

}  // namespace shardrun::library
