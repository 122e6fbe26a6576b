#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include <c10/core/StreamGuard.h>

#include "runtime/offload/state_array.h"
#include "runtime/zero/gradients/row_gradients.h"
#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// Collects gradients as autograd makes them, and leaves each owner with their fp32 sum over ranks and
/// passes. A unit is open while it holds gradients that have not been reduced. Once all its parameters have
/// one, its reduction is posted (see Note [Rounds]) and overlaps with the rest of the backward pass. Reducing
/// a unit early is harmless: missing gradients count as zeros, and a later one opens it again.
class Gradients {
 public:
  explicit Gradients(Context& context);
  virtual ~Gradients() = default;

  /// With `wait_for_readers`, a pass does not add to the sums while another rank may still read them.
  void begin_backward(bool last_of_step, bool wait_for_readers);
  /// Takes a gradient from the parameter's hook. It blocks for a round if it posts a reduction.
  void add(int parameter, const at::Tensor& gradient);
  /// These two implement DirectAccess::gradient_buffer() and DirectAccess::add_gradient_rows().
  virtual at::Tensor buffer_for(int /*parameter*/) { return {}; }
  bool add_rows(int parameter, std::span<const std::int64_t> indices, const at::Tensor& values);
  /// flush() posts the reductions of all open units. end_backward() does too, unless they can wait for the
  /// step's last pass.
  void end_backward();
  void flush();
  /// Ends a pass that threw.
  void abandon_backward() { in_pass_ = armed_ = last_of_step_ = false; }
  /// Every rank calls these together, when a round serves that need.
  void reduce(int unit);
  void reduce_rows(int unit);

  /// Makes the sums ready for the current stream.
  void wait_for_reductions();
  /// Waits for the reductions. Returns the sum of squares over this rank's shard.
  double finish();
  /// Whether this rank gave the parameter a gradient in this step.
  bool used(int parameter) const { return used_[parameter]; }
  /// Whether the backward pass under way, or else the last one, has given any gradient.
  bool reached() const { return reached_; }
  bool in_pass() const { return in_pass_; }
  /// How many passes have given a gradient in this step, and how many did in the last.
  std::int64_t passes() const { return passes_; }
  std::int64_t passes_before() const { return passes_before_; }
  /// It grows whenever the gradient may have changed.
  std::int64_t version() const { return version_; }
  /// Whether the unit's sums are of this step. If not, they count as zeros.
  bool reduced(int unit) const { return reduced_[unit]; }
  bool empty() const;
  /// The sums over the share of the parameters that this rank owns.
  virtual offload::StateArray& sums() = 0;
  /// Starts the next step.
  void reset();

  /// Reduces what the ranks' finished passes have left open, and waits for that. Returns which parameters
  /// have a gradient from those passes. Every rank calls it in the same round.
  std::vector<bool> settle();

  /// What the sums must be divided by, as they are now.
  double scale() const { return held_scale_; }
  /// The same for the gradients that come from now on. The sums follow when they have to.
  void set_scale(double scale);
  /// Multiplies the sums so that scale() is as given. It and the next two need that no unit be open.
  void rescale(double scale);
  /// Makes the parameter's part of the sums valid, for the caller to read or change.
  void prepare_edit(int parameter);
  /// Says that the caller has changed it, and whether it now counts as having a gradient.
  void note_edit(int parameter, bool used);

 protected:
  /// Whether open units wait for the step's last backward pass, at no cost in memory.
  virtual bool accumulates_locally() const = 0;
  /// store() keeps a gradient until its unit is reduced. start_reduction() adds the result's sum of squares
  /// to `squares`. During both, used() and reduced() still say what held before the call.
  virtual void store(int parameter, const at::Tensor& gradient) = 0;
  virtual void start_reduction(int unit, const at::Tensor& squares) = 0;
  /// Null if embeddings' gradients cannot be reduced by row.
  virtual RowGradients* rows() { return nullptr; }
  /// Waits for the reductions of one unit, or of all.
  virtual void wait(int unit) = 0;
  virtual void wait_all() = 0;

  bool open(int unit) const;

  Context& context_;

 private:
  bool reducing() const { return last_of_step_ || !accumulates_locally(); }
  /// Called before each gradient is taken.
  void prepare_to_add();
  /// Makes `gradient_stream_` the current stream, and has it wait for the one that was.
  c10::StreamGuard use_gradient_stream() const;

  /// The stream on which autograd hands over gradients: the one that was current when the engine was made.
  /// A round may be served in the middle of an operator on any other.
  const c10::Stream gradient_stream_;
  /// By unit, on the device: the sum of squares that its latest reduction left.
  at::Tensor squares_;
  /// Units whose sums have been changed since then.
  std::set<int> edited_;
  std::vector<bool> used_;
  std::vector<bool> used_before_pass_;
  std::vector<bool> reduced_;
  /// By unit: how many gradients came in this pass.
  std::vector<std::size_t> arrived_;
  /// Units that hold unreduced gradients, the longest untouched first.
  std::vector<int> open_;
  bool last_of_step_ = false;
  bool wait_for_readers_ = false;
  /// A pass has begun, and has or has not yet given its first gradient.
  bool in_pass_ = false;
  bool armed_ = false;
  bool reached_ = false;
  std::int64_t passes_ = 0;
  std::int64_t passes_before_ = 0;
  std::int64_t version_ = 0;
  double scale_ = 1;
  double held_scale_ = 1;
};

/// The gradients of stages 0 and 1. Each rank sums whole fp32 gradients, and reduces them once a step, in
/// place.
std::unique_ptr<Gradients> make_replicated_gradients(Context& context);

/// The gradients of stages 2 and 3. Each open unit has a bucket in the compute type, which is
/// reduce-scattered onto `sums` in every pass, so no rank holds the whole gradient.
std::unique_ptr<Gradients> make_sharded_gradients(Context& context,
                                                  std::unique_ptr<offload::StateArray> sums);

}  // namespace shardrun::zero
