#pragma once

#include <bit>
#include <span>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace shardrun::zero {

/// Calls `visit` with each defined tensor among an operator's arguments or results, also inside lists.
template <typename Visit>
void for_each_tensor(std::span<const c10::IValue> values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) visit(value.toTensor());
    } else if (value.isList()) {
      for_each_tensor(value.toListRef(), visit);
    }
  }
}

/// The floating-point types among some values. Python's numbers and 8-bit types do not count.
class TypeSet {
 public:
  explicit TypeSet(std::span<const c10::IValue> values) {
    for_each_tensor(values, [this](const at::Tensor& tensor) { bits_ |= bit_of(tensor); });
  }

  static bool counts(const at::Tensor& tensor) { return tensor.defined() && bit_of(tensor) != 0; }
  bool mixed() const { return std::popcount(bits_) > 1; }
  bool only_16_bits() const { return bits_ == kHalf || bits_ == kBFloat16; }
  c10::ScalarType narrow() const { return bits_ == kHalf ? at::kHalf : at::kBFloat16; }
  c10::ScalarType wide() const { return (bits_ & kDouble) != 0 ? at::kDouble : at::kFloat; }

 private:
  enum : unsigned { kHalf = 1, kBFloat16 = 2, kFloat = 4, kDouble = 8 };

  static unsigned bit_of(const at::Tensor& tensor) {
    switch (tensor.scalar_type()) {
      case at::kHalf:
        return kHalf;
      case at::kBFloat16:
        return kBFloat16;
      case at::kFloat:
        return kFloat;
      case at::kDouble:
        return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? 0U : kDouble;
      default:
        return 0;
    }
  }

  unsigned bits_ = 0;
};

}  // namespace shardrun::zero
