#include <vector>

#include "runtime/zero/gradients/gradients.h"
#include "runtime/zero/state/full_array.h"

namespace shardrun::zero {
namespace {

using Works = std::vector<std::unique_ptr<comm::Work>>;

void wait_for(Works& works, comm::WaitSite site = comm::WaitSite::current()) {
  for (const auto& work : works) work->wait(site);
  works.clear();
}

class ReplicatedGradients final : public Gradients {
 public:
  explicit ReplicatedGradients(Context& context)
      : Gradients(context),
        full_(context, at::kFloat, /*frozen=*/false),
        works_(context.layout.units().size()) {}

  offload::StateArray& sums() override { return full_; }

 private:
  bool accumulates_locally() const override { return true; }

  void store(int parameter, const at::Tensor& gradient) override {
    const int unit = context_.layout.unit_of(parameter);
    if (reduced(unit) && !open(unit)) reopen(unit);
    const bool fresh = !used(parameter) && !reduced(unit);
    ops::accumulate({gradient}, full_.parameter(parameter), fresh ? ops::Onto::kZeros : ops::Onto::kContent);
  }

  void start_reduction(int unit, const at::Tensor& squares) override {
    if (!reduced(unit)) {
      for (const int parameter : context_.unit(unit).parameters) {
        if (!used(parameter)) full_.parameter(parameter).zero_();
      }
    } else if (!open(unit)) {
      reopen(unit);
    }
    comm::Collectives& collectives = context_.collectives;
    works_[unit].push_back(
        collectives.reduce_scatter(full_.unit(unit), full_.shard(unit), ops::Onto::kZeros, squares));
    if (context_.owned.count != context_.shard.count) {
      works_[unit].push_back(collectives.all_gather(full_.shard(unit), full_.unit(unit)));
    }
  }

  /// Prepares a reduced unit for more gradients. This rank's shard holds the sum so far. The other shards are
  /// zeroed, since their owners hold those sums and would count them twice.
  void reopen(int unit) {
    wait_for(works_[unit]);
    const Unit& extent = context_.unit(unit);
    const std::int64_t begin = context_.shard.begin_in_unit(extent);
    full_.unit(unit).slice(0, 0, begin).zero_();
    full_.unit(unit).slice(0, begin + context_.shard.numel(extent)).zero_();
  }

  void wait(int unit) override { wait_for(works_[unit]); }
  void wait_all() override {
    for (Works& works : works_) wait_for(works);
  }

  FullArray full_;
  std::vector<Works> works_;
};

}  // namespace

std::unique_ptr<Gradients> make_replicated_gradients(Context& context) {
  return std::make_unique<ReplicatedGradients>(context);
}

}  // namespace shardrun::zero
