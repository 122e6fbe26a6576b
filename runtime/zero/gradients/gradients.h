#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <c10/core/StreamGuard.h>

#include "runtime/offload/state_array.h"
#include "runtime/zero/gradients/row_gradients.h"
#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// Takes gradients from autograd as they appear, and leaves their fp32 sum over ranks and micro-steps
/// with each owner. A unit is reduced as soon as it is complete, while the backward pass goes on.
/// One that is reduced early, or gets another gradient afterwards, simply opens again.
class Gradients {
 public:
  explicit Gradients(Context& context);
  virtual ~Gradients() = default;

  void begin_backward(bool last_of_step);
  void add(int parameter, const at::Tensor& gradient);
  /// As the DirectAccess, for the engine's own backward pass.
  virtual at::Tensor place(int /*parameter*/) { return {}; }
  bool add_rows(int parameter, std::span<const std::int64_t> indices, const at::Tensor& values);
  /// Asks for the reductions that the backward pass left open, or with flush() that any did.
  void end_backward();
  void flush();
  /// They serve rounds; see Note [Rounds].
  void reduce(int unit);
  void reduce_rows(int unit);

  /// Waits for the reductions. Returns the sum of squares over this rank's shard.
  double finish();
  /// Whether this rank gave the parameter a gradient in this step.
  bool used(int parameter) const { return used_[parameter]; }
  /// Whether the unit's sums are of this step. If not, they count as zeros.
  bool reduced(int unit) const { return reduced_[unit]; }
  bool empty() const;
  /// Laid out as the owned share.
  virtual offload::StateArray& sums() = 0;
  /// Starts the next step.
  void reset();

 protected:
  /// Whether open units wait for the step's last backward pass, at no cost in memory.
  virtual bool accumulates_locally() const = 0;
  /// While these run, used() and reduced() still say what held before.
  virtual void store(int parameter, const at::Tensor& gradient) = 0;
  virtual void start_reduction(int unit, const at::Tensor& squares) = 0;
  /// Null where gradients are only taken whole.
  virtual RowGradients* rows() { return nullptr; }
  /// Waits for the reductions of one unit, or of all.
  virtual void wait(int unit) = 0;
  virtual void wait_all() = 0;

  bool open(int unit) const;

  Context& context_;

 private:
  bool reducing() const { return last_of_step_ || !accumulates_locally(); }
  /// Goes to `home_`, after what the current stream holds.
  c10::StreamGuard go_home() const;

  /// The stream on which autograd hands over gradients: the one that was current when the engine was made.
  /// A round may be served in the middle of an operator on any other.
  const c10::Stream home_;
  /// By unit, on the device: the sum of squares that its latest reduction left.
  at::Tensor squares_;
  std::vector<bool> used_;
  std::vector<bool> reduced_;
  /// By unit: how many gradients came in this pass.
  std::vector<std::size_t> arrived_;
  /// Units that hold unreduced gradients, the longest untouched first.
  std::vector<int> open_;
  bool last_of_step_ = false;
};

/// Stages 0 and 1: each rank sums full fp32 gradients, and reduces them once per step, in place.
std::unique_ptr<Gradients> make_replicated_gradients(Context& context);

/// Stages 2 and 3: a bucket in the compute type per open unit, reduced onto `sums` in every pass.
std::unique_ptr<Gradients> make_sharded_gradients(Context& context,
                                                  std::unique_ptr<offload::StateArray> sums);

}  // namespace shardrun::zero
