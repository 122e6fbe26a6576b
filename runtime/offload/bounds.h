#pragma once

#include "runtime/base/error.h"
#include "runtime/offload/state_array.h"

namespace shardrun::offload {

inline void check_range(Range range, std::int64_t numel) {
  if (range.begin < 0 || range.numel < 0 || range.numel > numel - range.begin) {
    throw Error("{} elements from {} do not lie in a state array of {}", range.numel, range.begin, numel);
  }
}

inline void check_values(const at::Tensor& values, Range range, at::ScalarType dtype, c10::Device device) {
  if (values.numel() != range.numel || values.scalar_type() != dtype || values.device() != device ||
      !values.is_contiguous()) {
    throw Error("a state array was given {} x {} on {} to store, not a contiguous {} x {} on {}",
                values.numel(), c10::toString(values.scalar_type()), values.device().str(), range.numel,
                c10::toString(dtype), device.str());
  }
}

}  // namespace shardrun::offload
