#pragma once

#include <cstdint>
#include <span>

#include <ATen/core/Tensor.h>

namespace shardrun::ops {

/// A copy of host values on a device. It does not wait for the device.
at::Tensor upload(std::span<const std::int64_t> values, c10::Device device);
at::Tensor upload(std::span<const float> values, c10::Device device);

}  // namespace shardrun::ops
