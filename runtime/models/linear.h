#pragma once

#include <cstdint>
#include <memory>

#include "runtime/models/block.h"

// Note [One gradient for a tied embedding]: a word embedding is often a model's largest tensor. Autograd
// would hold one dense gradient from the projection and another from the lookup, and then add them.
// Instead the projection leaves its gradient in Pass::tied_gradient and reports none. The lookup, whose
// backward pass always comes later, adds its rows to that tensor and reports it as its own.

namespace shardrun::models {

/// The linear layer that gives a language model's logits, whose rows may be apart as in logits_of(). If
/// `tied_gradient` is not null, the weight's gradient is left there and not given to autograd.
at::Tensor project_onto_words(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                              const std::shared_ptr<at::Tensor>& tied_gradient);

/// Block::footprint of a linear layer with `out` outputs. It keeps its input only if its weight `trains`.
Footprint projection_footprint(Extent& extent, std::int64_t out, bool trains = true);

}  // namespace shardrun::models
