#include <algorithm>
#include <deque>
#include <utility>

#include <ATen/ops/empty.h>

#include "runtime/zero/gradients/gradients.h"
#include "runtime/zero/state/bf16_array.h"

namespace shardrun::zero {
namespace {

/// Bounds memory, since each reduction in flight keeps its bucket alive.
constexpr std::size_t kMaxInFlight = 2;

/// Where each unit's gradients wait, in the compute type, for its next reduction.
class Buckets {
 public:
  explicit Buckets(const Context& context)
      : context_(context),
        buckets_(context.layout.units().size()),
        states_(context.parameters.size(), State::kEmpty),
        never_reserve_(context.parameters.size()) {}

  bool started(int unit) const { return buckets_[unit].defined(); }
  bool filled(int parameter) const { return states_[parameter] == State::kFilled; }

  /// Returns the parameter's slice of its bucket, for its gradient to be computed in, or an undefined tensor.
  /// Whatever then happens to the bucket, nothing else writes to that memory.
  at::Tensor reserve(int parameter) {
    const Unit& unit = context_.unit(context_.layout.unit_of(parameter));
    if (unit.parameters.size() == 1 || states_[parameter] != State::kEmpty || never_reserve_[parameter])
      return {};
    states_[parameter] = State::kReserved;
    return slice_of(parameter);
  }

  /// Stores the gradient of a parameter that is not filled. One that was computed in its slice is not copied.
  void fill(int parameter, const at::Tensor& gradient) {
    const int unit = context_.layout.unit_of(parameter);
    if (context_.unit(unit).parameters.size() == 1) {
      buckets_[unit] = gradient;
    } else if (states_[parameter] != State::kReserved) {
      slice_of(parameter).copy_(gradient);
    } else if (slice_of(parameter).const_data_ptr() != gradient.const_data_ptr()) {
      never_reserve_[parameter] = true;
      cancel_reservations(unit);
      slice_of(parameter).copy_(gradient);
    }
    states_[parameter] = State::kFilled;
  }

  /// Removes the bucket and returns it, cut off after its last gradient and with zeros wherever none came.
  at::Tensor close(int unit) {
    cancel_reservations(unit);
    const at::Tensor bucket = std::exchange(buckets_[unit], {});
    if (!bucket.defined()) return at::empty({0}, context_.options(context_.dtype_of(unit)));
    std::int64_t end = 0;
    for (const int parameter : context_.unit(unit).parameters) {
      if (std::exchange(states_[parameter], State::kEmpty) != State::kFilled) continue;
      const Placement& placement = context_.layout.placements()[parameter];
      if (end < placement.offset) bucket.slice(0, end, placement.offset).zero_();
      end = placement.offset + placement.numel;
    }
    return bucket.narrow(0, 0, end);
  }

 private:
  enum class State : std::uint8_t { kEmpty, kReserved, kFilled };

  at::Tensor slice_of(int parameter) {
    const Placement& placement = context_.layout.placements()[parameter];
    at::Tensor& bucket = buckets_[placement.unit];
    if (!bucket.defined()) {
      bucket = at::empty({context_.unit(placement.unit).numel},
                         context_.options(context_.dtype_of(placement.unit)));
    }
    return bucket.narrow(0, placement.offset, placement.numel);
  }

  /// Goes on with a copy of the bucket if any slice is reserved, since its caller may still be using it.
  void cancel_reservations(int unit) {
    bool any = false;
    for (const int parameter : context_.unit(unit).parameters) {
      if (states_[parameter] != State::kReserved) continue;
      states_[parameter] = State::kEmpty;
      any = true;
    }
    if (any) buckets_[unit] = buckets_[unit].clone();
  }

  const Context& context_;
  std::vector<at::Tensor> buckets_;
  std::vector<State> states_;
  /// Set for a parameter whose gradient came from other memory than it had reserved, as happens when autograd
  /// adds up two uses of a weight. Reserving for it again would only cost a copy of the bucket.
  std::vector<bool> never_reserve_;
};

class ShardedGradients final : public Gradients {
 public:
  ShardedGradients(Context& context, std::unique_ptr<offload::StateArray> sums)
      : Gradients(context), sums_(std::move(sums)), buckets_(context), rows_(context, *sums_) {}

  offload::StateArray& sums() override { return *sums_; }

  at::Tensor buffer_for(int parameter) override {
    expect_gradient(parameter);
    return buckets_.reserve(parameter);
  }

 private:
  struct Reduction {
    int unit;
    offload::Range range;
    /// On a GPU, held for the copy stream's sake. On a CPU the work holds it for as long as it needs it.
    at::Tensor bucket;
    at::Tensor shard;
    comm::StreamEvent staged;
    std::unique_ptr<comm::Work> work;
  };

  bool accumulates_locally() const override { return false; }

  /// A range of such sums is widened into a buffer, which for a whole embedding would be very large.
  bool widens() const { return dynamic_cast<const Bf16Array*>(sums_.get()) != nullptr; }

  RowGradients* rows() override { return widens() ? nullptr : &rows_; }

  void expect_gradient(int parameter) {
    const int unit = context_.layout.unit_of(parameter);
    if (!buckets_.started(unit) && reduced(unit)) sums_->prefetch(context_.shard_range(unit));
  }

  void store(int parameter, const at::Tensor& gradient) override {
    // A second gradient for a parameter waits for the first to be reduced, since adding them here would round
    // the sum to 16 bits.
    if (buckets_.filled(parameter)) context_.rounds.reduce(context_.layout.unit_of(parameter));
    expect_gradient(parameter);
    buckets_.fill(parameter, gradient);
  }

  void start_reduction(int unit, const at::Tensor& squares) override {
    if (in_flight_.size() == kMaxInFlight) finish_oldest();
    const offload::Range range = context_.shard_range(unit);
    rows_.forget(unit);
    if (!widens() || context_.shard.count > 1) return start(unit, range, buckets_.close(unit), squares);
    // A rank that is alone can take any slice of the bucket by itself.
    const at::Tensor bucket = buckets_.close(unit);
    const std::int64_t most = Bf16Array::slice_numel(context_.device);
    for (std::int64_t begin = 0; begin < range.numel; begin += most) {
      if (in_flight_.size() == kMaxInFlight) finish_oldest();
      start(unit, {range.begin + begin, std::min(most, range.numel - begin)},
            comm::slice(bucket, begin, most), squares);
    }
  }

  void start(int unit, offload::Range range, at::Tensor bucket, const at::Tensor& squares) {
    const ops::Onto onto = reduced(unit) ? ops::Onto::kContent : ops::Onto::kZeros;
    Staging& staging = context_.staging;
    Reduction reduction{.unit = unit, .range = range, .bucket = std::move(bucket)};
    reduction.staged = staging.on_copy_stream([&] {
      reduction.shard = reduced(unit) ? staging.fetch(*sums_, range, context_.device)
                                      : staging.blank(*sums_, range, at::kFloat, context_.device);
      reduction.work = context_.collectives.reduce_scatter(reduction.bucket, reduction.shard, onto, squares);
    });
    if (context_.device.is_cpu()) reduction.bucket.reset();
    in_flight_.push_back(std::move(reduction));
  }

  void wait(int unit) override {
    while (std::ranges::find(in_flight_, unit, &Reduction::unit) != in_flight_.end()) finish_oldest();
  }

  void wait_all() override {
    while (!in_flight_.empty()) finish_oldest();
    context_.staging.drain();
  }

  void finish_oldest() {
    const Reduction oldest = std::move(in_flight_.front());
    in_flight_.pop_front();
    oldest.staged.block_current_stream();
    oldest.work->wait();
    context_.staging.put_back(*sums_, oldest.range, oldest.shard);
  }

  std::unique_ptr<offload::StateArray> sums_;
  Buckets buckets_;
  RowGradients rows_;
  std::deque<Reduction> in_flight_;
};

}  // namespace

std::unique_ptr<Gradients> make_sharded_gradients(Context& context,
                                                  std::unique_ptr<offload::StateArray> sums) {
  return std::make_unique<ShardedGradients>(context, std::move(sums));
}

}  // namespace shardrun::zero
