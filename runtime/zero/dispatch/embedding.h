#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include <ATen/core/Tensor.h>

namespace shardrun::zero {

struct Lookup {
  std::span<const std::int64_t> keys;
  /// Of the keys.
  at::IntArrayRef shape;
  /// Gets no gradient.
  std::optional<std::int64_t> padding_row;
  /// Optional. A gradient of the whole embedding that is found here in the backward pass is taken, and added
  /// to.
  std::shared_ptr<at::Tensor> handover;
};

/// An embedding, differentiable. Of a weight that an engine shards, only the rows in use are gathered and
/// reduced. A row's many uses are summed in fp32 and in a fixed order.
at::Tensor look_up(const at::Tensor& embedding, const Lookup& lookup);

}  // namespace shardrun::zero
