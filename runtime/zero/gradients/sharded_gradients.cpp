#include <algorithm>
#include <deque>
#include <utility>

#include "runtime/zero/gradients/buckets.h"
#include "runtime/zero/gradients/gradients.h"

namespace shardrun::zero {
namespace {

/// Bounds memory, since each reduction in flight keeps its bucket alive.
constexpr std::size_t kMaxInFlight = 2;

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
    /// On a GPU, held for the copy stream's sake. On a CPU the work holds it for as long as it needs it.
    at::Tensor bucket;
    at::Tensor shard;
    comm::StreamEvent staged;
    std::unique_ptr<comm::Work> work;
  };

  bool accumulates_locally() const override { return false; }

  RowGradients* rows() override { return &rows_; }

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
    const ops::Onto onto = reduced(unit) ? ops::Onto::kContent : ops::Onto::kZeros;
    Staging& staging = context_.staging;
    Reduction reduction{.unit = unit, .bucket = buckets_.close(unit)};
    rows_.forget(unit);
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
    context_.staging.put_back(*sums_, context_.shard_range(oldest.unit), oldest.shard);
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
