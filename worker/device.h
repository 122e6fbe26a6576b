#pragma once

#include <cstdint>
#include <optional>

#include <c10/core/Device.h>

namespace shardrun::worker {

/// Makes this process ready to compute, repeatably, on a GPU or else on the CPU. On a GPU it checks our
/// kernels against ATen's, and throws if they differ.
c10::Device open_device(std::optional<int> gpu, int threads);

/// All of a GPU's memory; unset for the CPU.
std::optional<std::int64_t> device_memory(c10::Device device);

/// Seeds the generator that dropout draws from.
void seed_dropout(c10::Device device, std::uint64_t seed);

}  // namespace shardrun::worker
