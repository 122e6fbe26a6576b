#include <vector>

#include "runtime/base/profile.h"
#include "runtime/zero/weights/parameter_storage.h"

namespace shardrun::zero {
namespace {

class ReplicatedWeights final : public Weights {
 public:
  ReplicatedWeights(Context& context, ParameterStorages& storages, const FullArray& training,
                    const FullArray& frozen)
      : context_(context), storages_(storages), training_(training), frozen_(frozen) {
    for (int i = 0; i < std::ssize(context.parameters); ++i) storages[i].point_to(local(i).data_ptr());
  }

  /// The model stays usable after the engine has gone.
  ~ReplicatedWeights() override {
    for (int i = 0; i < std::ssize(context_.parameters); ++i) storages_[i].hand_over(local(i));
  }

  bool on_demand() const override { return false; }

  at::Tensor local(int parameter) override {
    return (context_.layout.frozen(parameter) ? frozen_ : training_).parameter(parameter);
  }

  void after_update(bool frozen_too) override {
    if (context_.owned.count == 1) return;
    publish(training_);
    if (frozen_too) publish(frozen_);
  }

 private:
  void publish(const FullArray& full) {
    const profile::Span span(profile::Part::kGathers, "gather");
    std::vector<std::unique_ptr<comm::Work>> works;
    for (const int unit : full.units()) {
      works.push_back(context_.collectives.all_gather(full.shard(unit), full.unit(unit)));
    }
    for (const auto& work : works) work->wait();
  }

  Context& context_;
  ParameterStorages& storages_;
  const FullArray& training_;
  const FullArray& frozen_;
};

}  // namespace

std::unique_ptr<Weights> make_replicated_weights(Context& context, ParameterStorages& storages,
                                                 const FullArray& training, const FullArray& frozen) {
  return std::make_unique<ReplicatedWeights>(context, storages, training, frozen);
}

}  // namespace shardrun::zero
