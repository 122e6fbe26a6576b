#pragma once

namespace shardrun::zero {

/// Puts values behind the model's parameters: all the time (stages 0-2), or on demand (stage 3).
/// Every rank makes the same calls.
class Weights {
 public:
  virtual ~Weights() = default;

  /// Serves a round; see Note [Rounds].
  virtual void gather(int /*unit*/) {}
  virtual void end_pass() {}
  /// Around a change of the masters.
  virtual void before_update() {}
  virtual void after_update() {}
};

}  // namespace shardrun::zero
