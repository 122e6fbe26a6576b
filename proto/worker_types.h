#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>

#include "runtime/config/resolve.h"

/// The messages of control.proto as plain types. convert.h says how the two must correspond.
namespace shardrun::protocol {

enum class Command { kTrain, kVerify };

/// What the coordinator tells a worker.
struct Assignment {
  Command command = Command::kTrain;
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int local_world_size = 1;
  /// Counts the job's attempts, from 0.
  int generation = 0;
  /// Whether an earlier generation of this launch began to train.
  bool training_began = false;
  /// The index among the visible GPUs; unset on the CPU.
  std::optional<int> gpu;
  int threads = 1;
  /// The address at which the other ranks reach this host.
  std::string address = "127.0.0.1";
  int zero_stage = 0;
  config::Precision precision{};
  config::JobSource job;
  double heartbeat_seconds = 1;
  /// Set if the world size has changed: the first generation's global batch, which the job keeps unless a
  /// checkpoint has another.
  std::optional<std::int64_t> global_batch;
  /// For a program: the last checkpoint that this command saved, here or in an unfinished earlier launch.
  std::string checkpoint;
};

/// What has been asked of a rank. Ranks hear of it at different times, so they agree before acting.
struct Requests {
  /// The number of saves asked for in this generation.
  std::int64_t saves = 0;
  bool stop = false;
  /// The signal that a program's processes will get once they have saved for the stop.
  int signal = 0;
};

enum class Phase {
  kStarting,
  kLoading,
  kData,
  kForward,
  kBackward,
  kOptimizer,
  kEvaluating,
  kSaving,
  kExporting,
  /// A program that reports no phases.
  kRunning
};

struct Position {
  Phase phase = Phase::kStarting;
  std::int64_t step = 0;
};

/// Slow work outside the training steps, such as a download, for the console's progress bar.
struct Task {
  std::string what;
  std::int64_t done = 0;
  /// 0 when unknown.
  std::int64_t total = 0;
};

struct Heartbeat {
  Position position;
  /// Grows whenever the worker enters a phase or reports progress.
  std::int64_t moves = 0;
  /// Host-side collectives entered; then tensor collectives called, reached by the device, and finished.
  std::int64_t rounds = 0;
  std::int64_t enqueued = 0;
  std::int64_t reached = 0;
  std::int64_t completed = 0;
  bool waits_for_store = false;
  /// The worker's age, and how much of it was spent waiting for other ranks.
  double seconds = 0;
  double waited_seconds = 0;
  /// Slow work that moved since the last heartbeat.
  std::optional<Task> task;
  /// The worker's resident host memory.
  std::int64_t memory_bytes = 0;
};

struct Note {
  std::string line;
};

/// What report.html opens with. Text that is empty, and a count that is 0, are unknown and left out.
struct RunSummary {
  /// Such as "bert, from google-bert/bert-base-cased".
  std::string model;
  std::int64_t parameters = 0;
  /// Such as "text classification".
  std::string task;
  /// Where the training samples come from, and how many there are.
  std::string data;
  std::int64_t samples = 0;
  std::int64_t global_batch = 0;
  int zero_stage = 0;
  config::Precision precision{};
  /// The key of the evaluation's result by which the user judges the run, if they named one.
  std::string main_metric;
};

/// Training starts after `finished_steps`, so the records of any later steps are dropped.
struct TrainingBegan {
  std::int64_t finished_steps = 0;
  /// 0 for a program, whose length is unknown.
  std::int64_t total_steps = 0;
  RunSummary summary;
  /// An absolute path that gets the TensorBoard events besides runs/, or empty.
  std::string tensorboard_dir;
  /// For a program: the launcher prints a line after every so many steps, or none if this is 0.
  std::int64_t steps_per_print = 0;
};

using Results = std::map<std::string, double>;

/// What rank 0 reports after each optimizer step. The named members are the fields of the gRPC API.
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
  /// Model FLOPs utilisation, on a GPU whose peak is known.
  std::optional<double> mfu;
  std::optional<std::int64_t> peak_device_bytes;
  /// A new metric goes here, under its name, and then appears in metrics.jsonl, TensorBoard and Job.Watch.
  /// An entry in launcher/output/metrics.cpp also puts it in report.html, the console and `status --watch`.
  Results extra;

  double tokens_per_second() const { return step_seconds > 0 ? tokens / step_seconds : 0; }
};

struct Evaluation {
  std::int64_t step = 0;
  Results results;
};

struct CheckpointSaved {
  std::int64_t step = 0;
  std::string path;
};

/// A program's rank 0 sends it when an engine begins to train, and whenever the answer changes.
struct SaveObstacle {
  /// Why a request to save cannot be served; empty if it can.
  std::string reason;
};

struct Signalled {
  int signal = 0;
};

enum class Outcome { kSucceeded, kStopped };

struct Finished {
  Outcome outcome = Outcome::kSucceeded;
  Results results;
};

enum class Failure { kBadInput, kError, kLostPeer };

struct Failed {
  Failure failure = Failure::kError;
  std::string cause;
};

/// What a worker tells the coordinator.
using Report = std::variant<Heartbeat, Note, TrainingBegan, StepMetrics, Evaluation, CheckpointSaved,
                            SaveObstacle, Signalled, Finished, Failed>;

/// How a worker's process ended, as its agent saw it.
struct Exit {
  int code = 0;
  /// Not 0 if a signal ended it.
  int signal = 0;
  bool out_of_memory = false;
  Position position;
  std::string log_tail;
};

}  // namespace shardrun::protocol
