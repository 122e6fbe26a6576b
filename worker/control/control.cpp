#include "worker/control/control.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <tuple>

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "proto/worker_process.h"
#include "runtime/base/error.h"
#include "runtime/base/host_memory.h"
#include "worker/control/injection.h"
#include "worker/control/link.h"

namespace shardrun::worker {
namespace {

using Clock = std::chrono::steady_clock;

void print_line(const std::string& line) { std::fputs((line + '\n').c_str(), stderr); }

std::string required_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) throw InputError("{} is not set; workers are started by `shardrun train`", name);
  return value;
}

/// Mapped for the life of the process.
protocol::SharedPosition& map_shared_position() {
  void* memory = ::mmap(nullptr, sizeof(protocol::SharedPosition), PROT_READ | PROT_WRITE, MAP_SHARED,
                        protocol::kPositionDescriptor, 0);
  if (memory == MAP_FAILED)
    throw Error("the agent's shared memory is missing; was this worker started by hand?");
  ::close(protocol::kPositionDescriptor);
  return *static_cast<protocol::SharedPosition*>(memory);
}

void die_with_children() {
  print_line("the coordinator is gone; ending this worker");
  const bool leads_group = ::getpgrp() == ::getpid();
  ::kill(leads_group ? 0 : ::getpid(), SIGKILL);
}

class JobControl final : public Control {
 public:
  /// Only a worker of ours takes the stop signals, and shares its position with its agent.
  JobControl(std::unique_ptr<Link> link, bool is_worker)
      : link_(std::move(link)),
        is_worker_(is_worker),
        position_(is_worker ? map_shared_position() : own_position_),
        pulse_([this](const std::stop_token& stop) { pulse(stop); }) {}

  /// An attached program's is never destroyed.
  ~JobControl() override {
    pulse_.request_stop();
    ::pthread_kill(pulse_.native_handle(), SIGUSR1);
  }

  void inject(std::vector<Injection> injections) { injections_ = std::move(injections); }

  const Assignment& assignment() const override { return link_->assignment(); }
  KeyValueStore& store() override { return *link_; }
  Activity& activity() override { return activity_; }

  Requests requests() const override {
    Requests requests = link_->requests();
    requests.stop |= signalled_;
    return requests;
  }

  void enter(Phase phase, std::int64_t step) override {
    position_.step = step;
    position_.phase = phase;
    ++moves_;
    for (const Injection& injection : injections_) {
      if (injection.matches(assignment(), {phase, step})) injection.strike();
    }
  }

  void progress(std::string_view what, std::int64_t done, std::int64_t total) override {
    const std::lock_guard lock(task_mutex_);
    if (task_.what == what && task_.done == done) return;
    task_.what = what;
    task_.done = done;
    task_.total = total;
    task_moved_ = true;
    ++moves_;
  }

  void note(const std::string& line) override {
    log(line);
    link_->send(protocol::Note{line});
  }

  void begin_training(const TrainingBegan& began) override {
    log(fmt::format("training begins with {} of {} steps done", began.finished_steps, began.total_steps));
    link_->send(began);
  }

  void report_step(const StepMetrics& metrics) override { link_->send(metrics); }

  void report_evaluation(std::int64_t step, const protocol::Results& results) override {
    link_->send(protocol::Evaluation{step, results});
  }

  void report_checkpoint(std::int64_t step) override {
    log(fmt::format("saved checkpoint-{}", step));
    link_->send(protocol::CheckpointSaved{step});
  }

  void flush() override { link_->deliver(heartbeat()); }

  void finish(Outcome outcome, const protocol::Results& results) override {
    log(fmt::format("{} at step {}", outcome == Outcome::kStopped ? "stopped" : "finished",
                    position_.step.load()));
    link_->deliver(protocol::Finished{outcome, results});
  }

  void fail(Failure failure, const std::string& cause) override {
    log("error: " + cause);
    link_->send(heartbeat());
    link_->deliver(protocol::Failed{failure, cause});
  }

 private:
  /// A program's streams are its own, and reach the console.
  void log(const std::string& line) const {
    if (is_worker_) print_line(line);
  }

  protocol::Heartbeat heartbeat() {
    const std::lock_guard lock(task_mutex_);
    return {.position = position_.load(),
            .moves = moves_,
            .rounds = activity_.rounds,
            .enqueued = activity_.enqueued,
            .reached = activity_.reached,
            .completed = activity_.completed,
            .waits_for_store = link_->waits_for_store(),
            .seconds = std::chrono::duration<double>(Clock::now() - born_).count(),
            .waited_seconds = static_cast<double>(activity_.waited_nanoseconds) / 1e9,
            .task = std::exchange(task_moved_, false) ? std::optional(task_) : std::nullopt,
            .memory_bytes = resident_bytes()};
  }

  /// Sends the heartbeats, and between them takes the stop signals, which every thread has blocked.
  void pulse(const std::stop_token& stop) {
    sigset_t signals = protocol::stop_signal_set();
    if (!is_worker_) sigemptyset(&signals);
    const auto nanoseconds = static_cast<std::int64_t>(assignment().heartbeat_seconds * 1e9);
    const timespec interval{.tv_sec = nanoseconds / 1'000'000'000, .tv_nsec = nanoseconds % 1'000'000'000};
    while (true) {
      const int signal = ::sigtimedwait(&signals, nullptr, &interval);
      if (stop.stop_requested()) return;
      if (signal > 0 && !signalled_.exchange(true)) link_->send(protocol::Signalled{signal});
      link_->send(heartbeat());
    }
  }

  const std::unique_ptr<Link> link_;
  const bool is_worker_;
  protocol::SharedPosition own_position_{.phase = Phase::kRunning};
  protocol::SharedPosition& position_;
  const Clock::time_point born_ = Clock::now();
  std::vector<Injection> injections_;
  Activity activity_;
  std::atomic<std::int64_t> moves_ = 0;
  std::atomic<bool> signalled_ = false;

  std::mutex task_mutex_;
  protocol::Task task_;
  bool task_moved_ = false;

  std::jthread pulse_;
};

/// One user's hold on the control that all in a process share.
class Attachment final : public Control {
 public:
  explicit Attachment(Control& shared) : shared_(shared) {}

  const Assignment& assignment() const override { return shared_.assignment(); }
  KeyValueStore& store() override { return shared_.store(); }
  Activity& activity() override { return shared_.activity(); }
  Requests requests() const override { return shared_.requests(); }
  void enter(Phase phase, std::int64_t step) override { shared_.enter(phase, step); }
  void progress(std::string_view what, std::int64_t done, std::int64_t total) override {
    shared_.progress(what, done, total);
  }
  void note(const std::string& line) override { shared_.note(line); }
  void begin_training(const TrainingBegan& began) override { shared_.begin_training(began); }
  void report_step(const StepMetrics& metrics) override { shared_.report_step(metrics); }
  void report_evaluation(std::int64_t step, const protocol::Results& results) override {
    shared_.report_evaluation(step, results);
  }
  void report_checkpoint(std::int64_t step) override { shared_.report_checkpoint(step); }
  void flush() override { shared_.flush(); }
  void finish(Outcome, const protocol::Results&) override { shared_.flush(); }
  void fail(Failure failure, const std::string& cause) override { shared_.fail(failure, cause); }

 private:
  Control& shared_;
};

std::unique_ptr<JobControl> open_control(bool is_worker) {
  Link::Options options{.address = required_variable(protocol::kAddressVariable),
                        .token = required_variable(protocol::kTokenVariable),
                        .generation = std::stoi(required_variable(protocol::kGenerationVariable)),
                        .rank = std::stoi(required_variable(protocol::kRankVariable)),
                        // A program is its agent's to end.
                        .on_loss = is_worker ? die_with_children : +[] {}};
  if (is_worker) ::unsetenv(protocol::kTokenVariable);
  auto control = std::make_unique<JobControl>(Link::open(std::move(options)), is_worker);
  try {
    if (const char* text = std::getenv(kInjectVariable)) control->inject(parse_injections(text));
  } catch (const InputError& error) {
    control->fail(Failure::kBadInput, error.what());
    if (!is_worker) std::ignore = control.release();
    throw;
  }
  return control;
}

/// The threads that start meanwhile take no signals, which are the program's.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

std::unique_ptr<Control> join_job() {
  const sigset_t signals = protocol::stop_signal_set();
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // The log is a file, which would otherwise lose its last lines in a crash.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  return open_control(/*is_worker=*/true);
}

std::unique_ptr<Control> attach_to_job() {
  if (std::getenv(protocol::kProgramVariable) == nullptr) return nullptr;
  // Never destroyed: its threads must not be waited for while the process exits.
  static JobControl* const shared = [] {
    const SignalsBlocked blocked;
    return open_control(/*is_worker=*/false).release();
  }();
  return std::make_unique<Attachment>(*shared);
}

}  // namespace shardrun::worker
