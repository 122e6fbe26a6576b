#include <map>
#include <vector>

#include <ATen/ops/zeros.h>

#include "runtime/base/profile.h"
#include "runtime/zero/weights/parameter_storage.h"

namespace shardrun::zero {
namespace {

class ReplicatedWeights final : public Weights {
 public:
  ReplicatedWeights(Context& context, ParameterStorages& storages, const StateArrays& arrays,
                    const FullArray& training, const FullArray& frozen)
      : context_(context), storages_(storages), arrays_(arrays), training_(training), frozen_(frozen) {
    for (const int unit : training.units()) {
      if (context.dtype_of(unit) != context.dtype)
        fp32_units_[unit] = at::zeros({context.unit(unit).numel}, context.options(at::kFloat));
    }
    for (int i = 0; i < std::ssize(context.parameters); ++i) storages[i].point_to(local(i).data_ptr());
  }

  /// The model stays usable after the engine has gone.
  ~ReplicatedWeights() override {
    for (int i = 0; i < std::ssize(context_.parameters); ++i) storages_[i].hand_over(local(i));
  }

  bool on_demand() const override { return false; }

  at::Tensor local(int parameter) override {
    const Placement& placement = context_.layout.placements()[parameter];
    if (const auto unit = fp32_units_.find(placement.unit); unit != fp32_units_.end())
      return unit->second.narrow(0, placement.offset, placement.numel);
    return (context_.layout.frozen(parameter) ? frozen_ : training_).parameter(parameter);
  }

  void after_update(bool frozen_too) override {
    if (context_.owned.count == 1) {
      for (const auto& [unit, values] : fp32_units_) values.copy_(master_of(unit));
      return;
    }
    publish(training_);
    if (frozen_too) publish(frozen_);
  }

 private:
  at::Tensor master_of(int unit) {
    return context_.staging.fetch(*arrays_.master, context_.owned_range(unit), context_.device);
  }

  void publish(const FullArray& full) {
    const profile::Span span(profile::Part::kGathers, "gather");
    std::vector<at::Tensor> shards;
    std::vector<std::unique_ptr<comm::Work>> works;
    for (const int unit : full.units()) {
      const bool fp32 = fp32_units_.contains(unit);
      const at::Tensor& shard = shards.emplace_back(fp32 ? master_of(unit) : full.shard(unit));
      works.push_back(context_.collectives.all_gather(shard, fp32 ? fp32_units_[unit] : full.unit(unit)));
    }
    for (const auto& work : works) work->wait();
  }

  Context& context_;
  ParameterStorages& storages_;
  const StateArrays& arrays_;
  const FullArray& training_;
  const FullArray& frozen_;
  /// The units that the 16-bit arrays cannot hold.
  std::map<int, at::Tensor> fp32_units_;
};

}  // namespace

std::unique_ptr<Weights> make_replicated_weights(Context& context, ParameterStorages& storages,
                                                 const StateArrays& arrays, const FullArray& training,
                                                 const FullArray& frozen) {
  return std::make_unique<ReplicatedWeights>(context, storages, arrays, training, frozen);
}

}  // namespace shardrun::zero
