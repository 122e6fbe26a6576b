#pragma once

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

}  // namespace shardrun::zero
