#pragma once

#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

namespace at {
class Tensor;
}

namespace shardrun::onnx {

class Call;

/// A function of a Call that gives one tensor, or several.
struct Kernel {
  using One = at::Tensor (*)(const Call&);
  using Many = std::vector<at::Tensor> (*)(const Call&);

  template <typename Function>
  constexpr Kernel(Function function) {
    if constexpr (std::is_convertible_v<Function, One>) {
      one = function;
    } else {
      many = function;
    }
  }

  One one = nullptr;
  Many many = nullptr;
};

enum Trait : unsigned {
  /// No gradient passes through it.
  kDiscrete = 1U << 0,
  /// Two calls with the same inputs may differ.
  kRandom = 1U << 1,
  /// What its backward pass keeps.
  kKeepsInputs = 1U << 2,
  kKeepsOutput = 1U << 3,
  /// One operand may be a scalar on the host while another is on a device.
  kTakesScalars = 1U << 4,
  /// Its inputs after the first are sizes or settings, which are read on the host.
  kHostArguments = 1U << 5,
  /// It only moves the elements of its first input, or for Concat of all.
  kMoves = 1U << 6,
};

struct Operator {
  std::string_view name;
  Kernel kernel;
  unsigned traits = 0;

  bool is(Trait trait) const { return (traits & trait) != 0; }
};

/// Null for one that has no kernel.
const Operator* find_operator(std::string_view name);

/// Those of ONNX's operators that a graph may use, sorted. A few need no kernel.
std::vector<std::string_view> supported_operators();

// The table's parts, each in the file of that name.
std::span<const Operator> elementwise_operators();
std::span<const Operator> shape_operators();
std::span<const Operator> indexing_operators();
std::span<const Operator> reduction_operators();
std::span<const Operator> layer_operators();
std::span<const Operator> window_operators();
std::span<const Operator> attention_operators();
std::span<const Operator> recurrent_operators();

}  // namespace shardrun::onnx
