#include "worker/rank/stop_signals.h"

#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <ctime>

#include <unistd.h>

#include "proto/worker_process.h"
#include "runtime/base/numbers.h"

namespace shardrun::worker {
namespace {

enum class Mode { kUsual, kDeferred, kIgnored, kIgnoredFromAll };

std::atomic<Mode> mode = Mode::kUsual;
std::atomic<int> caught = 0;
std::atomic<std::time_t> patience_seconds = 0;
/// These three are set before the handler is installed. A forked child inherits the handler.
pid_t owner = 0;
pid_t agent = -1;
timer_t patience_timer{};

void set_patience_timer(std::time_t seconds) {
  const itimerspec once{.it_value = {.tv_sec = seconds}};
  ::timer_settime(patience_timer, 0, &once, nullptr);
}

void on_stop_signal(int signal, siginfo_t* origin, void* /*context*/) {
  const bool out_of_patience = origin->si_code == SI_TIMER && caught != 0;
  const bool insists = origin->si_pid == agent || (signal == SIGINT && caught == SIGINT);
  if (::getpid() != owner || mode == Mode::kUsual || out_of_patience ||
      (insists && mode != Mode::kIgnoredFromAll)) {
    if (out_of_patience) signal = caught;
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  } else if (int none = 0; mode == Mode::kDeferred && caught.compare_exchange_strong(none, signal)) {
    set_patience_timer(patience_seconds);
  }
}

struct sigaction action_for(int signal) {
  struct sigaction action{};
  ::sigaction(signal, nullptr, &action);
  return action;
}

}  // namespace

void defer_stop_signals(std::chrono::duration<double> patience) {
  if (owner == 0) {
    sigevent expiry{.sigev_signo = SIGTERM, .sigev_notify = SIGEV_SIGNAL};
    if (::timer_create(CLOCK_MONOTONIC, &expiry, &patience_timer) != 0) return;
    owner = ::getpid();
    if (const char* text = std::getenv(protocol::kAgentVariable)) agent = to_number<int>(text).value_or(-1);
  }
  patience_seconds = static_cast<std::time_t>(std::ceil(patience.count()));
  mode = Mode::kDeferred;
  struct sigaction ours{};
  ours.sa_sigaction = on_stop_signal;
  ours.sa_flags = SA_SIGINFO | SA_RESTART;
  // Each time, since a program that has set a handler for a while puts back the default and not ours.
  for (const int signal : protocol::stop_signals()) {
    if (action_for(signal).sa_handler == SIG_DFL) ::sigaction(signal, &ours, nullptr);
  }
}

int caught_stop_signal() { return caught; }

void ignore_stop_signals(bool from_the_agent_too) {
  mode = from_the_agent_too ? Mode::kIgnoredFromAll : Mode::kIgnored;
  if (owner != 0) set_patience_timer(0);
}

void restore_stop_signals() { mode = Mode::kUsual; }

bool program_handles(int signal) {
  const struct sigaction action = action_for(signal);
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN &&
         action.sa_sigaction != on_stop_signal;
}

}  // namespace shardrun::worker
