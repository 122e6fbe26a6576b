#pragma once

#include <vector>

#include <c10/core/DispatchKeySet.h>

#include "runtime/zero/dispatch/arguments.h"

namespace c10 {
class OperatorHandle;
}  // namespace c10

namespace shardrun::zero {

// Note [Mixed types]
// Only parameters take the compute type. Inputs, targets, buffers and the tensors that a model makes keep
// theirs, so operators get fp32 and 16-bit arguments together. Most promote them to the wider type, and the
// rest are converted here:
//   1. A matmul with a weight runs in the weight's type; see Note [Derived weights]. So does attention on a
//   GPU, in that of its values.
//   2. A norm runs in the wider type, or in that of its running statistics, and answers in its weight's type.
//   3. A scatter converts the values to the type of the tensor that they go into.
//   4. Any other operator that PyTorch's autocast has a rule for runs in the wider type.
//   5. An operator that still refuses is called again, in the type of the tensor that it writes, or else in
//      the wider type.
// The first four do not wait for a refusal, since under torch.compile only the real kernel might refuse, long
// after the types were traced.

/// Passes the call on to `keys`, with its arguments converted where PyTorch would refuse their `types`.
void redispatch_with_matching_types(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                    std::vector<c10::IValue>* stack, TypeSet types);

}  // namespace shardrun::zero
