#pragma once

#include <stdexcept>
#include <utility>

#include <fmt/format.h>

namespace shardrun {

/// A failure while running. The message is for the user: the thing, the value found, the way out.
class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

/// Something the user gave is wrong, so trying again cannot help. Programs exit 2 on it.
class InputError : public Error {
 public:
  using Error::Error;
};

/// This rank failed only because another one went away; it is a consequence, not a cause.
class PeerError : public Error {
 public:
  using Error::Error;
};

}  // namespace shardrun
