#include "runtime/ops/dropout.h"

#include <cmath>
#include <mutex>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "runtime/base/error.h"
#include "runtime/base/seeds.h"

namespace shardrun::ops {
namespace {

std::uint64_t next_seed(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  if (device.is_cpu()) return generator.get<at::CPUGeneratorImpl>()->random64();
  // A GPU's generator is a seed and an offset on the host. The offset must stay a multiple of 4.
  const std::uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return derive_seed(generator.current_seed(), "mask", offset);
}

}  // namespace

Dropout Dropout::draw(double probability, c10::Device device) {
  if (probability == 0) return {};
  return {probability, static_cast<std::int64_t>(next_seed(device))};
}

kernels::Dropout Dropout::for_kernel() const {
  if (!(probability >= 0 && probability <= 1)) {
    throw Error("dropout: the probability is {}, not from 0 to 1", probability);
  }
  constexpr double kLevels = 1 << kernels::Dropout::kBits;
  const double threshold = std::round(probability * kLevels);
  return {.seed = static_cast<std::uint64_t>(seed),
          .threshold = static_cast<std::uint32_t>(threshold),
          .scale = threshold < kLevels ? static_cast<float>(kLevels / (kLevels - threshold)) : 0};
}

}  // namespace shardrun::ops
