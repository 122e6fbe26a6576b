#include <cmath>
#include <mutex>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/dropout.h>

#include "runtime/base/seeds.h"
#include "runtime/models/autograd.h"
#include "runtime/models/block.h"
#include "runtime/models/operators.h"

namespace shardrun::models {
namespace {

/// A CPU mask that is a function of a seed and the element's index. It is far cheaper than LibTorch's,
/// does not depend on the number of threads, and is drawn again for the gradient instead of being kept.
class Mask {
 public:
  explicit Mask(double probability) : threshold_(std::lround(probability * kLevels)) {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::scoped_lock lock(generator.mutex());
    seed_ = generator.get<at::CPUGeneratorImpl>()->random64();
  }

  at::Tensor apply(const at::Tensor& tensor) const {
    const at::Tensor input = tensor.contiguous();
    at::Tensor output = input.new_empty(input.sizes());
    input.element_size() == 2 ? copy_kept<std::uint16_t>(input, output)
                              : copy_kept<std::uint32_t>(input, output);
    if (threshold_ < kLevels) output.mul_(static_cast<double>(kLevels) / (kLevels - threshold_));
    return output;
  }

 private:
  /// One hash decides four elements, with 16 bits each.
  static constexpr std::int64_t kPerHash = 4;
  static constexpr std::uint32_t kLevels = 1U << 16;

  /// Zero has no bit set in any float type, so only the elements' size matters.
  template <typename Bits>
  void copy_kept(const at::Tensor& input, const at::Tensor& output) const {
    const auto* from = static_cast<const Bits*>(input.const_data_ptr());
    auto* to = static_cast<Bits*>(output.mutable_data_ptr());
    const auto copy_group = [from, to, mask = *this](std::int64_t group, std::int64_t count) {
      std::uint64_t random = mix(mask.seed_ + group);
#pragma GCC unroll 4
      for (std::int64_t i = 0; i < count; ++i, random /= kLevels) {
        const auto keep = static_cast<Bits>(-static_cast<int>(random % kLevels >= mask.threshold_));
        to[group * kPerHash + i] = from[group * kPerHash + i] & keep;
      }
    };
    const std::int64_t groups = input.numel() / kPerHash;
    at::parallel_for(0, groups, /*grain_size=*/8192, [&](std::int64_t begin, std::int64_t end) {
      const auto local = copy_group;  // So that the compiler need not reload it after each store.
      for (std::int64_t group = begin; group < end; ++group) local(group, kPerHash);
    });
    copy_group(groups, input.numel() % kPerHash);
  }

  std::uint32_t threshold_;
  std::uint64_t seed_ = 0;
};

class Dropout : public Block {
 public:
  explicit Dropout(double probability) : probability_(probability) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    return pass.training ? dropped(input, probability_) : input;
  }

  Footprint footprint(Extent& extent) const override {
    if (probability_ == 0) return {};
    const std::int64_t mask = extent.device.is_cpu() ? 0 : extent.numel();
    return {mask, mask + 2 * extent.bytes()};
  }

 private:
  double probability_;
};

}  // namespace

at::Tensor dropped(const at::Tensor& input, double probability) {
  if (probability == 0) return input;
  if (!input.is_cpu()) return at::dropout(input, probability, /*train=*/true);
  return differentiable({input}, [&] {
    const Mask mask(probability);
    return Step{mask.apply(input),
                [mask](const at::Tensor& gradient) { return std::vector{mask.apply(gradient)}; }};
  });
}

BlockPtr dropout(double probability) { return std::make_shared<Dropout>(probability); }

}  // namespace shardrun::models
