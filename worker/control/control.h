#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/base/activity.h"
#include "runtime/base/key_value_store.h"
#include "runtime/config/resolve.h"

namespace shardrun::worker {

enum class Command { kTrain, kVerify };

/// What the coordinator tells a worker.
struct Assignment {
  Command command = Command::kTrain;
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int local_world_size = 1;
  int generation = 0;
  /// The index among the visible GPUs; unset on the CPU.
  std::optional<int> gpu;
  int threads = 1;
  /// The address at which the other ranks reach this host.
  std::string address = "127.0.0.1";
  int zero_stage = 0;
  config::Precision precision{};
  config::JobSource job;
};

enum class Phase { kStarting, kLoading, kData, kForward, kBackward, kOptimizer, kEvaluating, kSaving, kExporting };

struct StepMetrics {
  std::int64_t step = 0;
  double epoch = 0;
  double loss = 0;
  double grad_norm = 0;
  double learning_rate = 0;
  double loss_scale = 1;
  bool skipped = false;
  std::int64_t tokens = 0;
  double step_seconds = 0;
};

/// What has been asked of this rank. Ranks hear of it at different times, so they agree before acting.
struct Requests {
  /// The number of saves asked for in this generation.
  std::int64_t saves = 0;
  bool stop = false;
};

enum class Outcome { kSucceeded, kStopped };
enum class Failure { kBadInput, kError, kLostPeer };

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
  /// A line for the console. The same line from several ranks or generations is shown once.
  virtual void note(const std::string& line) = 0;

  /// Rank 0 alone calls these four. Training starts after `finished_steps`, so any metrics of later
  /// steps are dropped.
  virtual void begin_training(std::int64_t finished_steps, std::int64_t total_steps) = 0;
  virtual void report_step(const StepMetrics& metrics) = 0;
  virtual void report_evaluation(std::int64_t step, const std::map<std::string, double>& results) = 0;
  virtual void report_checkpoint(std::int64_t step) = 0;

  /// Blocks until the coordinator has written the reports so far to disk.
  virtual void flush() = 0;

  /// The last call. Both block, briefly, until the coordinator has heard. Rank 0's `results` become
  /// all_results.json.
  virtual void finish(Outcome outcome, const std::map<std::string, double>& results) = 0;
  virtual void fail(Failure failure, const std::string& cause) = 0;
};

/// Joins the job named by the environment that the agent set, starts the heartbeats, and turns
/// SIGINT, SIGTERM and SIGUSR1 into a request to stop. Call it before any other thread starts.
std::unique_ptr<Control> join_job();

}  // namespace shardrun::worker
