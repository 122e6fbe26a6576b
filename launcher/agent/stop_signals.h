#pragma once

#include <chrono>
#include <csignal>
#include <vector>

#include "proto/worker_process.h"

/// Other threads start with these signals blocked, and the main one takes them only while it serves a job. So
/// one that comes after Asio has put back the default action cannot change the exit code.
namespace shardrun::launcher {

/// The stop signals that the user has added. It is set before any thread starts.
inline std::vector<int> added_stop_signals;

inline std::vector<int> stop_signals() {
  std::vector<int> signals = protocol::stop_signals();
  signals.insert(signals.end(), added_stop_signals.begin(), added_stop_signals.end());
  return signals;
}

/// For the calling thread.
inline void block_stop_signals(bool blocked) {
  const sigset_t signals = protocol::set_of(blocked ? stop_signals() : std::vector<int>());
  ::pthread_sigmask(SIG_SETMASK, &signals, nullptr);
}

/// While they are blocked: waits for one, and returns its number, or 0 after `patience`.
inline int await_stop_signal(std::chrono::milliseconds patience) {
  const sigset_t signals = protocol::set_of(stop_signals());
  const timespec timeout{.tv_sec = patience.count() / 1000, .tv_nsec = patience.count() % 1000 * 1'000'000};
  const int signal = ::sigtimedwait(&signals, nullptr, &timeout);
  return signal > 0 ? signal : 0;
}

}  // namespace shardrun::launcher
