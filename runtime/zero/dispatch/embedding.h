#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include <ATen/core/Tensor.h>

namespace shardrun::zero {

struct Lookup {
  std::span<const std::int64_t> keys;
  /// The shape of the keys, which the result has too, followed by the embedding's width.
  at::IntArrayRef shape;
  /// This row gets no gradient.
  std::optional<std::int64_t> padding_row;
  /// Optional. If the backward pass finds a dense gradient here, it takes it and adds its own rows to it; see
  /// Note [One gradient for a tied embedding].
  std::shared_ptr<at::Tensor> tied_gradient;
};

/// A differentiable embedding lookup. If an engine shards the weight, only the rows in use are gathered and
/// reduced. The gradients of a row's many uses are summed in fp32 and in a fixed order.
at::Tensor look_up(const at::Tensor& embedding, const Lookup& lookup);

}  // namespace shardrun::zero
