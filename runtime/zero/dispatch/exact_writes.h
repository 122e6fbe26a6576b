#pragma once

#include <ATen/core/stack.h>

namespace c10 {
class OperatorHandle;
}

namespace shardrun::zero {

/// If the operator changes 16-bit parameters in place, runs it on their fp32 masters and returns true. In 16
/// bits a small change, such as a decay or a moving average, would be rounded away.
bool write_to_masters(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace shardrun::zero
