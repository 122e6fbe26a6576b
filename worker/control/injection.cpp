#include "worker/control/injection.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <thread>

#include <fmt/ranges.h>
#include <unistd.h>

#include "proto/names.h"
#include "runtime/base/error.h"
#include "runtime/base/numbers.h"

namespace shardrun::worker {
namespace {

constexpr auto kActions =
    std::to_array<std::string_view>({"throw", "segfault", "abort", "kill", "hang", "freeze", "slow"});

/// Removes and returns `text` up to the first separator.
std::string_view take_until(char separator, std::string_view& text) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

template <typename Number>
Number parse_number(std::string_view key, std::string_view text) {
  if (const auto number = to_number<Number>(text)) return *number;
  throw InputError("{} has {}='{}'; use a number", kInjectVariable, key, text);
}

void set(Injection& injection, std::string_view key, std::string_view value) {
  if (key == "rank") {
    injection.rank = parse_number<std::int64_t>(key, value);
  } else if (key == "generation") {
    injection.generation = parse_number<std::int64_t>(key, value);
  } else if (key == "step") {
    injection.step = parse_number<std::int64_t>(key, value);
  } else if (key == "seconds") {
    injection.seconds = parse_number<double>(key, value);
  } else if (key == "after") {
    if (value != "save" && value != "stop")
      throw InputError("{} has after='{}'; use save or stop", kInjectVariable, value);
    injection.after = value == "save" ? Injection::After::kSave : Injection::After::kStop;
  } else if (key == "phase") {
    injection.phase = protocol::named<protocol::Phase>(value);
    if (!injection.phase) {
      throw InputError("{} has phase='{}'; use a phase that status shows, such as forward", kInjectVariable,
                       value);
    }
  } else {
    throw InputError("{} has the key '{}'; use rank, generation, step, phase, after or seconds",
                     kInjectVariable, key);
  }
}

Injection parse_injection(std::string_view text) {
  const std::string_view action = take_until(':', text);
  const auto* found = std::ranges::find(kActions, action);
  if (found == kActions.end()) {
    throw InputError("{} has the action '{}'; use one of {}", kInjectVariable, action,
                     fmt::join(kActions, ", "));
  }
  Injection injection{.action = static_cast<Injection::Action>(found - kActions.begin())};
  while (!text.empty()) {
    std::string_view value = take_until(',', text);
    const std::string_view key = take_until('=', value);
    set(injection, key, value);
  }
  return injection;
}

}  // namespace

bool Injection::matches(const protocol::Assignment& worker, const protocol::Position& position) const {
  return (!rank || rank == worker.rank) && (!generation || generation == worker.generation) &&
         (!step || step == position.step) && (!phase || phase == position.phase);
}

void Injection::strike() const {
  switch (action) {
    case Action::kThrow:
      throw Error("an error injected by {}", kInjectVariable);
    case Action::kSegfault:
      std::raise(SIGSEGV);
      break;
    case Action::kAbort:
      fmt::print(stderr, "an abort injected by {}\n", kInjectVariable);
      std::abort();
    case Action::kKill:
      std::raise(SIGKILL);
      break;
    case Action::kHang:
      while (true) ::pause();
    case Action::kFreeze:
      std::raise(SIGSTOP);
      break;
    case Action::kSlow:
      std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
      break;
  }
}

std::vector<Injection> parse_injections(std::string_view text) {
  std::vector<Injection> injections;
  while (!text.empty()) injections.push_back(parse_injection(take_until(';', text)));
  return injections;
}

}  // namespace shardrun::worker
