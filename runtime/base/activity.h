#pragma once

#include <atomic>
#include <cstdint>

namespace shardrun {

/// How far one rank has come in the sequence of collectives that all ranks share. Heartbeats carry
/// it, so that the coordinator can tell a hung rank from those that wait for it.
struct Activity {
  /// Host-side collectives entered.
  std::atomic<std::int64_t> rounds = 0;
  /// Tensor collectives: called, reached by the device, and finished.
  std::atomic<std::int64_t> enqueued = 0;
  std::atomic<std::int64_t> reached = 0;
  std::atomic<std::int64_t> completed = 0;
  /// How long collectives have blocked the calling thread. A straggler waits least.
  std::atomic<std::int64_t> waited_nanoseconds = 0;
};

}  // namespace shardrun
