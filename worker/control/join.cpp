// How a process finds the coordinator of its job.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <thread>
#include <tuple>

#include <boost/scope/scope_exit.hpp>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/base/error.h"
#include "worker/control/control.h"
#include "worker/control/injection.h"
#include "worker/control/rejoin.h"

namespace shardrun::worker {
namespace {

constexpr const char* kRejoinedVariable = "SHARDRUN_REJOINED";
/// A worker takes it out of its environment, so that its children do not get it.
std::string worker_token;

std::string required_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) throw InputError("{} is not set; workers are started by `shardrun train`", name);
  return value;
}

/// Mapped for the life of the process.
protocol::SharedPosition* map_shared_position() {
  void* memory = ::mmap(nullptr, sizeof(protocol::SharedPosition), PROT_READ | PROT_WRITE, MAP_SHARED,
                        protocol::kPositionDescriptor, 0);
  if (memory == MAP_FAILED)
    throw Error("the agent's shared memory is missing; was this worker started by hand?");
  ::fcntl(protocol::kPositionDescriptor, F_SETFD, FD_CLOEXEC);
  return static_cast<protocol::SharedPosition*>(memory);
}

void die_with_children() {
  std::fputs("the coordinator is gone; ending this worker\n", stderr);
  const bool leads_group = ::getpgrp() == ::getpid();
  ::kill(leads_group ? 0 : ::getpid(), SIGKILL);
}

std::unique_ptr<Control> open_control(bool is_worker) {
  Link::Options options{.address = required_variable(protocol::kAddressVariable),
                        .token = required_variable(protocol::kTokenVariable),
                        .generation = std::stoi(required_variable(protocol::kGenerationVariable)),
                        .rank = std::stoi(required_variable(protocol::kRankVariable)),
                        // A program is its agent's to end.
                        .on_loss = is_worker ? die_with_children : +[] {}};
  if (is_worker) {
    worker_token = options.token;
    if (std::getenv(kRejoinedVariable) != nullptr) options.key_prefix = "rejoined/";
    for (const char* name : {protocol::kTokenVariable, kRejoinedVariable}) ::unsetenv(name);
  }
  auto control =
      std::make_unique<Control>(Link::open(std::move(options)), is_worker ? map_shared_position() : nullptr);
  try {
    if (const char* text = std::getenv(kInjectVariable)) {
      control->on_enter([faults = parse_injections(text), &self = *control](const auto& position) {
        for (const Injection& fault : faults) {
          if (!fault.matches(self.assignment(), position)) continue;
          if (fault.after == Injection::After::kSave) self.wait_for_save();
          while (fault.after == Injection::After::kStop && !self.requests().stop)
            std::this_thread::sleep_for(std::chrono::milliseconds(5));
          fault.strike();
        }
      });
    }
  } catch (const InputError& error) {
    control->fail(Failure::kBadInput, error.what());
    if (!is_worker) std::ignore = control.release();
    throw;
  }
  return control;
}

}  // namespace

std::unique_ptr<Control> join_job() {
  const sigset_t signals = protocol::stop_signal_set();
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // The log is a file, which would otherwise lose its last lines in a crash.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  return open_control(/*is_worker=*/true);
}

void prepare_to_rejoin(Control& control) {
  // The coordinator goes by the return to the first phase, so it must have seen a later one.
  control.flush();
  control.enter(Phase::kStarting, 0);
  control.flush();
  // Libraries leave some sockets open across an exec.
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    ::fcntl(descriptor, F_SETFD, descriptor <= protocol::kLifelineDescriptor ? 0 : FD_CLOEXEC);
  }
  ::setenv(protocol::kTokenVariable, worker_token.c_str(), /*overwrite=*/1);
  ::setenv(kRejoinedVariable, "1", /*overwrite=*/1);
}

Control* attach_to_job() {
  if (std::getenv(protocol::kProgramVariable) == nullptr) return nullptr;
  // Never destroyed: its threads must not be waited for while the process exits.
  static Control* const shared = [] {
    // Signals are the program's, so the threads that start here have all of them blocked.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, &before);
    const boost::scope::scope_exit restore([&] { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); });
    return open_control(/*is_worker=*/false).release();
  }();
  return shared;
}

}  // namespace shardrun::worker
