#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/models/block.h"
#include "runtime/models/lora_targets.h"
#include "runtime/zero/dispatch/embedding.h"

// LoRA: a frozen layer's output gains scale x dropout(input) x A' x B'.

namespace shardrun::models {

/// Declares A and B, if the blueprint has an adapter that targets the module.
std::optional<Factors> add_factors(Blueprint& blueprint, const std::string& module, Layer layer,
                                   std::int64_t in, std::int64_t out);

/// A frozen linear layer with its adapter, as one step of autograd. That keeps the input and its product with
/// A, and draws the dropout mask again. `transposed` is as in LinearOptions, and `bias` may be undefined.
at::Tensor adapted_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                          bool transposed, const Factors& factors, const Pass& pass);

/// scale x dropout(input) x A', for a caller that multiplies by B itself.
at::Tensor low_rank_input(const at::Tensor& input, const Factors& factors, const Pass& pass);

/// What the adapter adds to the rows that are looked up. As in PEFT, it has no dropout.
at::Tensor low_rank_rows(zero::Lookup lookup, const Factors& factors, const Pass& pass);

/// The memory of a linear layer with this input, given that of the layer without its adapter.
Footprint with_factors(const Footprint& frozen, const Extent& input, const Factors& factors);

}  // namespace shardrun::models
