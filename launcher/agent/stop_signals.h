#pragma once

#include <chrono>
#include <csignal>
#include <vector>

#include "proto/worker_process.h"

/// Other threads start with these signals blocked, and the main one takes them only while it serves a job. So
/// one that comes after Asio has put back the default action cannot change the exit code.
namespace shardrun::launcher {

/// A closed terminal stops the job in good order too, unless it runs under nohup.
inline std::vector<int> stop_signals() {
  std::vector<int> signals(protocol::kStopSignals.begin(), protocol::kStopSignals.end());
  struct sigaction hangup{};
  if (::sigaction(SIGHUP, nullptr, &hangup) != 0 || hangup.sa_handler != SIG_IGN) signals.push_back(SIGHUP);
  return signals;
}

inline sigset_t set_of(const std::vector<int>& signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

/// For the calling thread.
inline void block_stop_signals(bool blocked) {
  const sigset_t signals = set_of(blocked ? stop_signals() : std::vector<int>());
  ::pthread_sigmask(SIG_SETMASK, &signals, nullptr);
}

/// While they are blocked: waits for one, and returns its number, or 0 after `patience`.
inline int await_stop_signal(std::chrono::milliseconds patience) {
  const sigset_t signals = set_of(stop_signals());
  const timespec timeout{.tv_sec = patience.count() / 1000, .tv_nsec = patience.count() % 1000 * 1'000'000};
  const int signal = ::sigtimedwait(&signals, nullptr, &timeout);
  return signal > 0 ? signal : 0;
}

}  // namespace shardrun::launcher
