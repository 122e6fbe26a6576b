#pragma once

#include <cstdint>
#include <optional>

#include <c10/core/Device.h>

namespace shardrun::worker {

/// Makes this process ready to compute on the device. Throws InputError if a GPU does not suit the
/// installation, and Error if our kernels differ from ATen's on it.
void open_device(c10::Device device);

/// All of a GPU's memory; unset for the CPU.
std::optional<std::int64_t> device_memory(c10::Device device);

/// The most that this process's tensors have taken at once on a GPU; unset for the CPU.
std::optional<std::int64_t> peak_device_bytes(c10::Device device);

/// Seeds the generator that dropout draws from.
void seed_dropout(c10::Device device, std::uint64_t seed);

}  // namespace shardrun::worker
