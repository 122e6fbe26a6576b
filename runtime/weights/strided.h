#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace shardrun::weights {

/// Fills `out` with a storage's elements from `first` on.
using RunReader = std::function<void(std::int64_t first, std::span<float> out)>;

/// Elements [begin, begin + out.size()), in row-major order, of a view that starts at the storage's element
/// 0. It reads runs of a megabyte at most, and passes over long gaps.
void read_strided(std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
                  std::int64_t begin, std::span<float> out, const RunReader& read);

}  // namespace shardrun::weights
