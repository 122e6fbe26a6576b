#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "proto/worker_types.h"
#include "runtime/base/activity.h"
#include "runtime/base/key_value_store.h"

namespace shardrun::worker {

using protocol::Assignment;
using protocol::Command;
using protocol::Failure;
using protocol::Outcome;
using protocol::Phase;
using protocol::Requests;
using protocol::StepMetrics;
using protocol::TrainingBegan;

/// A worker's line to the coordinator. Safe from any thread. Only calls that say so block.
class Control {
 public:
  virtual ~Control() = default;

  virtual const Assignment& assignment() const = 0;
  virtual KeyValueStore& store() = 0;
  virtual Activity& activity() = 0;
  virtual Requests requests() const = 0;

  /// `step` is the one being worked on, or outside a step the last one finished.
  virtual void enter(Phase phase, std::int64_t step) = 0;
  /// Slow work that is moving; rank 0's is drawn on the console.
  virtual void progress(std::string_view what, std::int64_t done, std::int64_t total) = 0;
  /// A line for the console and this worker's log. The same line from several ranks or generations is shown
  /// once.
  virtual void note(const std::string& line) = 0;

  /// Rank 0 alone calls these four.
  virtual void begin_training(const TrainingBegan& began) = 0;
  virtual void report_step(const StepMetrics& metrics) = 0;
  virtual void report_evaluation(std::int64_t step, const std::map<std::string, double>& results) = 0;
  virtual void report_checkpoint(std::int64_t step) = 0;

  /// Blocks until the coordinator has written the reports so far to their files, and has found that the job
  /// still holds its output folder; if it does not, this never returns. Call it before anything there is
  /// published or deleted. The metrics of a checkpoint's steps then outlive any process.
  virtual void flush() = 0;

  /// The last call. Both block, briefly, until the coordinator has heard. Rank 0's `results` become
  /// all_results.json.
  virtual void finish(Outcome outcome, const std::map<std::string, double>& results) = 0;
  virtual void fail(Failure failure, const std::string& cause) = 0;
};

/// Joins the job named by the environment that the agent set, starts the heartbeats, and turns
/// the stop signals into a request to stop. Call it before any other thread starts.
/// If the coordinator goes away, the process and its children are killed.
std::unique_ptr<Control> join_job();

/// For a program under `shardrun run`; null in any other process. It takes over no signals, and may be called
/// late, from any thread and again. All results in one process share one link, which lasts as long as the
/// process, so destroying one says nothing to the coordinator. Of the assignment, `job`, `zero_stage` and
/// `precision` mean nothing. begin_training and finish are optional, and fail ends the generation.
/// Throws Error if the coordinator cannot be reached.
std::unique_ptr<Control> attach_to_job();

}  // namespace shardrun::worker
