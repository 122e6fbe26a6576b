#include "worker/control/control.h"

#include <cstdio>
#include <utility>

#include <fmt/format.h>
#include <pthread.h>

#include "runtime/base/host_memory.h"

namespace shardrun::worker {

Control::Control(std::unique_ptr<Link> link, protocol::SharedPosition* shared_position)
    : link_(std::move(link)),
      assignment_(link_->assignment()),
      position_(shared_position != nullptr ? *shared_position : own_position_),
      pulse_([this](const std::stop_token& stop) { pulse(stop); }) {}

Control::Control(Assignment assignment, std::unique_ptr<KeyValueStore> store)
    : own_store_(std::move(store)), assignment_(std::move(assignment)) {}

Control::~Control() {
  // The signal ends the wait between two heartbeats.
  if (pulse_.request_stop() && is_worker()) ::pthread_kill(pulse_.native_handle(), SIGUSR1);
}

Requests Control::requests() const {
  Requests requests = link_ ? link_->requests() : Requests();
  requests.stop |= signalled_;
  return requests;
}

void Control::enter(Phase phase, std::int64_t step) {
  position_.step = step;
  position_.phase = phase;
  ++moves_;
  if (observer_) observer_({phase, step});
}

void Control::progress(std::string_view what, std::int64_t done, std::int64_t total) {
  const std::lock_guard lock(task_mutex_);
  if (task_.what == what && task_.done == done) return;
  task_.what = what;
  task_.done = done;
  task_.total = total;
  task_moved_ = true;
  ++moves_;
}

void Control::note(const std::string& line) {
  log(line);
  send(protocol::Note{line});
  if (!link_ && assignment_.rank == 0) fmt::print(stderr, "shardrun: {}\n", line);
}

void Control::log(const std::string& line) const {
  if (is_worker()) std::fputs((line + '\n').c_str(), stderr);
}

void Control::begin_training(const TrainingBegan& began) {
  log(fmt::format("training begins with {} of {} steps done", began.finished_steps, began.total_steps));
  send(began);
}

void Control::report_checkpoint(const protocol::CheckpointSaved& saved) {
  log(fmt::format("saved checkpoint-{}", saved.step));
  send(saved);
}

void Control::wait_for_save() {
  if (save_waiter_) save_waiter_();
  flush();
}

void Control::finish(Outcome outcome, const protocol::Results& results) {
  log(fmt::format("{} at step {}", outcome == Outcome::kStopped ? "stopped" : "finished",
                  position_.step.load()));
  deliver(protocol::Finished{outcome, results});
}

void Control::fail(Failure failure, const std::string& cause) {
  log("error: " + cause);
  send(heartbeat());
  deliver(protocol::Failed{failure, cause});
}

void Control::send(const protocol::Report& report) {
  if (link_) link_->send(report);
}

void Control::deliver(const protocol::Report& report) {
  if (link_) link_->deliver(report);
}

protocol::Heartbeat Control::heartbeat() {
  const std::lock_guard lock(task_mutex_);
  return {.position = position_.load(),
          .moves = moves_,
          .rounds = activity_.rounds,
          .enqueued = activity_.enqueued,
          .reached = activity_.reached,
          .completed = activity_.completed,
          .waits_for_store = link_ && link_->waits_for_store(),
          .seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - born_).count(),
          .waited_seconds = static_cast<double>(activity_.waited_nanoseconds) / 1e9,
          .task = std::exchange(task_moved_, false) ? std::optional(task_) : std::nullopt,
          .memory_bytes = resident_bytes()};
}

/// Sends the heartbeats, and between them takes a worker's stop signals, which every thread has blocked.
void Control::pulse(const std::stop_token& stop) {
  sigset_t signals = protocol::stop_signal_set();
  if (!is_worker()) sigemptyset(&signals);
  const auto nanoseconds = static_cast<std::int64_t>(assignment_.heartbeat_seconds * 1e9);
  const timespec interval{.tv_sec = nanoseconds / 1'000'000'000, .tv_nsec = nanoseconds % 1'000'000'000};
  while (true) {
    const int signal = ::sigtimedwait(&signals, nullptr, &interval);
    if (stop.stop_requested()) return;
    if (signal > 0 && !signalled_.exchange(true)) send(protocol::Signalled{signal});
    send(heartbeat());
  }
}

}  // namespace shardrun::worker
