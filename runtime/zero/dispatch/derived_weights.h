#pragma once

#include <optional>
#include <span>

#include <ATen/core/Tensor.h>

namespace c10 {
class OperatorHandle;
struct IValue;
}  // namespace c10

// Note [Derived weights]
// A model may compute the matrix that it multiplies by: it normalises a parameter, masks it, or joins
// several. That matmul should run in 16 bits like any other with a weight, but a matmul of activations must
// not round an fp32 operand. So the storages that were computed from 16-bit parameters are remembered while
// they live. A result counts if the operator took only weights and scalars, or if it worked element by
// element and kept a weight's shape, as a mask does.
namespace shardrun::zero {

/// The compute type, if the tensor is a parameter, a view of one, or derived from one.
std::optional<c10::ScalarType> weight_type(const at::Tensor& tensor);
/// If `original` is a weight, so is from now on the tensor with which torch.compile traces in its place.
void inherit_weight_type(const at::Tensor& original, const at::Tensor& stand_in);

/// Looks at an operator's arguments before it runs, and remembers its results if they are weights.
class Derivation {
 public:
  Derivation(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
  void remember(std::span<const c10::IValue> results) const;

 private:
  /// Unset if the results are no weights.
  std::optional<c10::ScalarType> type_;
  /// Whether an fp32 argument may widen the result. If none does, an fp32 result is what the user asked for.
  bool promoted_ = false;
};

}  // namespace shardrun::zero
