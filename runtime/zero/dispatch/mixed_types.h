#pragma once

#include <optional>
#include <span>

#include <c10/core/ScalarType.h>

namespace c10 {
struct FunctionSchema;
struct IValue;
}  // namespace c10

namespace shardrun::zero {

/// A model written for fp32 makes fp32 tensors of its own, such as an RNN's first hidden state, a mask or a
/// target. This converts the arguments of an operator that would refuse them beside 16-bit ones: to
/// `weights`, the type of the parameters among them, and without any to fp32.
void match_types(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments,
                 std::optional<c10::ScalarType> weights);

}  // namespace shardrun::zero
