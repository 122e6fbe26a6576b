#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "proto/worker_process.h"
#include "runtime/base/activity.h"
#include "worker/control/link.h"

namespace shardrun::worker {

using protocol::Assignment;
using protocol::Command;
using protocol::Failure;
using protocol::Outcome;
using protocol::Phase;
using protocol::Requests;
using protocol::StepMetrics;
using protocol::TrainingBegan;

/// A rank's line to the coordinator. Safe from any thread. Only calls that say so block.
class Control {
 public:
  /// Starts the heartbeats. A worker of ours shares its position with its agent, and takes the stop signals
  /// as a request to stop. A user's program does neither, and gives no `shared_position`.
  Control(std::unique_ptr<Link> link, protocol::SharedPosition* shared_position);
  /// For a program under another launcher, or none. Nothing is requested of it, its reports go nowhere, and
  /// rank 0 prints its notes.
  Control(Assignment assignment, std::unique_ptr<KeyValueStore> store);
  ~Control();

  bool has_coordinator() const { return link_ != nullptr; }
  const Assignment& assignment() const { return assignment_; }
  KeyValueStore& store() { return link_ ? *link_ : *own_store_; }
  Activity& activity() { return activity_; }
  Requests requests() const;

  /// `step` is the one being worked on, or outside a step the last one finished.
  void enter(Phase phase, std::int64_t step);
  /// Has enter() call `observer`. Set it before other threads use the control.
  void on_enter(std::function<void(const protocol::Position&)> observer) { observer_ = std::move(observer); }
  /// Slow work that is moving; rank 0's is drawn on the console.
  void progress(std::string_view what, std::int64_t done, std::int64_t total);
  /// A line for the console and this worker's log. The same line from several ranks or generations is shown
  /// once.
  void note(const std::string& line);
  /// A line for a worker's log alone. A program's streams are its own, so it prints nothing there.
  void log(const std::string& line) const;

  /// Rank 0 alone calls these.
  void begin_training(const TrainingBegan& began);
  void report_step(const StepMetrics& metrics) { send(metrics); }
  void report_evaluation(std::int64_t step, const protocol::Results& results) {
    send(protocol::Evaluation{step, results});
  }
  void report_checkpoint(const protocol::CheckpointSaved& saved);
  void report_obstacle(const std::string& reason) { send(protocol::SaveObstacle{reason}); }

  /// Blocks until the coordinator has written the reports so far to their files, and has found that the job
  /// still holds its output folder; if it does not, this never returns. Call it before anything there is
  /// published or deleted. The metrics of a checkpoint's steps then outlive any process.
  void flush() { deliver(heartbeat()); }

  /// Blocks until the coordinator has heard of the checkpoint that is being written, if there is one. Its
  /// writer says how to wait for it. Both are for the training thread.
  void wait_for_save();
  void set_save_waiter(std::function<void()> waiter) { save_waiter_ = std::move(waiter); }

  /// The last call. Both block, briefly, until the coordinator has heard. Rank 0's `results` become
  /// all_results.json.
  void finish(Outcome outcome, const protocol::Results& results);
  void fail(Failure failure, const std::string& cause);

 private:
  bool is_worker() const { return &position_ != &own_position_; }
  void send(const protocol::Report& report);
  void deliver(const protocol::Report& report);
  protocol::Heartbeat heartbeat();
  void pulse(const std::stop_token& stop);

  const std::unique_ptr<Link> link_;
  const std::unique_ptr<KeyValueStore> own_store_;
  const Assignment assignment_;
  protocol::SharedPosition own_position_{.phase = Phase::kRunning};
  protocol::SharedPosition& position_ = own_position_;
  const std::chrono::steady_clock::time_point born_ = std::chrono::steady_clock::now();
  std::function<void(const protocol::Position&)> observer_;
  std::function<void()> save_waiter_;
  Activity activity_;
  std::atomic<std::int64_t> moves_ = 0;
  std::atomic<bool> signalled_ = false;

  std::mutex task_mutex_;
  protocol::Task task_;
  bool task_moved_ = false;

  std::jthread pulse_;
};

/// For a worker of ours: joins the job named by the environment that the agent set. Call it before any other
/// thread starts. If the coordinator goes away, the process and its children are killed.
std::unique_ptr<Control> join_job();

/// For a program under `shardrun run`; null in any other process. It may be called late, from any thread and
/// again, and gives one control that lasts as long as the process. Of the assignment, `job`, `zero_stage` and
/// `precision` mean nothing. Throws Error if the coordinator cannot be reached.
Control* attach_to_job();

}  // namespace shardrun::worker
