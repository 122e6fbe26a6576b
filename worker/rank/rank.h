#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "runtime/comm/collectives.h"
#include "runtime/comm/stream_event.h"
#include "runtime/zero/engine.h"
#include "worker/control/control.h"
#include "worker/rank/checkpoint_writer.h"
#include "worker/rank/save_policy.h"

namespace shardrun::worker {

/// This rank's share of a step's loss, on its way from the device to the host. Make it before the optimizer's
/// step. The device has passed the copy by the end of that, so the host waits for the device only once.
class PendingLoss {
 public:
  /// The share is `sum` x `weight`.
  PendingLoss(const at::Tensor& sum, double weight);

  /// Adds up the ranks' shares. Every rank calls it.
  double total(comm::Collectives& collectives) const;

 private:
  at::Tensor sum_;
  comm::StreamEvent copied_;
  double weight_;
};

/// One rank of a job, whatever program it runs: worker/train builds on it for `shardrun train`, and library/
/// for a user's program. A feature that every job should have goes here.
struct Rank {
  explicit Rank(Control& own_control);

  /// Opens the device, and blocks until every rank has joined the collectives. Call it once, before anything
  /// below. A rank waits for up to `timeout` in a collective.
  void connect(c10::Device own_device, config::Transport transport, std::chrono::seconds timeout);

  int index() const { return control.assignment().rank; }
  int world_size() const { return control.assignment().world_size; }
  bool leads() const { return index() == 0; }

  /// Every rank makes these calls, and rank 0's figures go to the coordinator.
  void begin_training(const TrainingBegan& began);
  /// For a checkpoint that the program has written in a format of its own.
  void note_checkpoint(std::int64_t step, const std::filesystem::path& path);
  void begin_step() { step_began = std::chrono::steady_clock::now(); }
  /// Reports `metrics`, which has what only the program knows, with the loss, the engine's figures and the
  /// time since begin_step(). `ideal_seconds` is what the step would take at the GPUs' peak rate, if known.
  StepMetrics end_step(StepMetrics metrics, const PendingLoss& loss, const zero::StepResult& result,
                       std::optional<double> ideal_seconds = {});
  /// Gives up the collectives once every rank has finished with them. The coordinator hears the outcome, if
  /// there is one, and rank 0's `results` become all_results.json.
  void leave(std::optional<Outcome> outcome, const protocol::Results& results = {});

  Control& control;
  /// Slow work, and lines for the user. A line that several ranks give is shown once.
  const Progress progress;
  const Notify notify;
  c10::Device device = c10::kCPU;
  std::unique_ptr<comm::Collectives> collectives;
  std::optional<SavePolicy> policy;
  std::optional<CheckpointWriter> writer;
  std::chrono::steady_clock::time_point step_began;
};

}  // namespace shardrun::worker
