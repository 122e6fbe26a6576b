#pragma once

#include <chrono>
#include <cstdint>

namespace shardrun::comm {
class Collectives;
}

namespace shardrun::worker {

class Control;

/// What is wanted of the job. It is the same on every rank.
struct Wanted {
  /// Somebody waits for a checkpoint, which is therefore kept. A stop wants one too.
  bool requested = false;
  /// The clock calls for a checkpoint, which is needed only until the next.
  bool overdue = false;
  bool stop = false;
  /// The signal that goes with the stop, if any.
  int signal = 0;

  bool save() const { return requested || overdue; }
};

/// Decides when a job saves and stops. Ranks hear of a request at different times, and their clocks differ,
/// so they act only on what they have agreed.
class SavePolicy {
 public:
  SavePolicy(const Control& control, comm::Collectives& collectives)
      : control_(control), collectives_(collectives) {}

  /// Every rank calls it at the same point between two steps. A save is overdue `seconds` after the last,
  /// or never if that is 0.
  const Wanted& agree(double seconds);
  /// The last agreement, less what has been served since.
  const Wanted& wanted() const { return wanted_; }
  /// Whether this rank knows of a stop, even one that no step has agreed on.
  bool has_heard_of_stop() const;
  /// The present step is saved, or will not be. Serves the requests so far, and starts the clock again.
  void note_save();

 private:
  const Control& control_;
  comm::Collectives& collectives_;
  Wanted wanted_;
  std::int64_t saves_heard_ = 0;
  std::chrono::steady_clock::time_point last_save_ = std::chrono::steady_clock::now();
};

}  // namespace shardrun::worker
