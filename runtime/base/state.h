#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace shardrun {

/// Training state is addressed by parameter name, slot and element range, never by rank. The slots
/// are these two, and the optimizer's moments under PyTorch's names ("exp_avg", ...).
inline constexpr const char* kMasterSlot = "master";
inline constexpr const char* kGradientSlot = "gradient";

/// Elements [begin, begin + numel) of one slot of one parameter, flattened in row-major order.
struct StateRange {
  std::string parameter;
  std::string slot;
  std::int64_t begin = 0;
  std::int64_t numel = 0;
};

/// Fills `out`, which is host memory of `range.numel` elements.
using StateReader = std::function<void(const StateRange& range, std::span<float> out)>;

struct ParameterShape {
  std::string name;
  std::vector<std::int64_t> shape;

  std::int64_t numel() const {
    std::int64_t product = 1;
    for (const std::int64_t size : shape) product *= size;
    return product;
  }
};

}  // namespace shardrun
