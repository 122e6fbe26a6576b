#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "proto/worker_types.h"

namespace shardrun::worker {

inline constexpr const char* kInjectVariable = "SHARDRUN_INJECT";

/// A fault for tests and drills. It strikes whenever a worker enters a phase and all that is set matches.
struct Injection {
  enum class Action { kThrow, kSegfault, kAbort, kKill, kHang, kFreeze, kSlow };
  enum class After { kNothing, kSave, kStop };

  Action action = Action::kThrow;
  std::optional<std::int64_t> rank;
  std::optional<std::int64_t> generation;
  std::optional<std::int64_t> step;
  std::optional<protocol::Phase> phase;
  /// How long kSlow takes.
  double seconds = 1;
  /// What it waits for: a checkpoint that is still being written, or a request to stop.
  After after = After::kNothing;

  bool matches(const protocol::Assignment& worker, const protocol::Position& position) const;
  void strike() const;
};

/// From text such as "throw:rank=1,step=5,phase=backward;slow:rank=0,seconds=0.1". Throws InputError.
std::vector<Injection> parse_injections(std::string_view text);

}  // namespace shardrun::worker
