#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "proto/job_status.h"

namespace shardrun::protocol {

/// The name of an enumerator that only a newer version of shardrun has.
inline constexpr std::string_view kUnknownName = "unknown";

/// The words that the console, `status` and failure.json use.
std::string_view name(Phase phase);
std::string_view name(JobState state);
std::string_view name(FaultKind kind);

/// The inverse of name().
template <typename Enum>
std::optional<Enum> named(std::string_view word) {
  for (int number = 0; name(static_cast<Enum>(number)) != kUnknownName; ++number) {
    if (name(static_cast<Enum>(number)) == word) return static_cast<Enum>(number);
  }
  return std::nullopt;
}

inline bool has_ended(JobState state) { return state >= JobState::kSucceeded; }

/// "SIGKILL", or "signal 40".
std::string signal_name(int signal);

/// `text` as valid UTF-8 with no control characters but newline and tab, cut to about `max_bytes`:
/// fit for a protobuf string, JSON and a terminal.
std::string printable(std::string_view text, std::size_t max_bytes = 16384);

}  // namespace shardrun::protocol
