#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "runtime/base/state.h"

/// The arithmetic that merges an adapter into a weight. The adapter's tensors are held whole, and the weight
/// passes through in parts. All functions throw InputError if the shapes do not fit.
namespace shardrun::checkpoint {

/// A tensor whose values are computed when they are read. As a matrix, its rows are its first dimension.
struct LazyTensor {
  ParameterShape parameter;
  /// Fills `out` with the flattened tensor's elements from `begin` on.
  std::function<void(std::int64_t begin, std::span<float> out)> read;
};

struct Lora {
  /// The shape is [experts * rank, inputs...].
  LazyTensor a;
  /// The shape is [outputs, rank * experts], with any trailing ones.
  LazyTensor b;
  float scale = 1;
  /// The weight is [inputs, outputs], as an embedding's is, and not [outputs, inputs].
  bool transposed = false;
  /// The weight is a stack of this many matrices.
  std::int64_t experts = 1;
};

LazyTensor add_lora(LazyTensor weight, const Lora& lora);
/// Adds `lora`, and rescales each output by its magnitude over its norm. The norm is that of `original` with
/// this adapter alone, whatever others `weight` has in it. It reads all of `original` once.
LazyTensor add_dora(LazyTensor weight, const LazyTensor& original, const Lora& lora,
                    const LazyTensor& magnitudes);
LazyTensor add_scaled(LazyTensor weight, const LazyTensor& addend, float scale);
/// There is a factor for each row, or for each column.
LazyTensor multiply(LazyTensor weight, const LazyTensor& factors, bool by_column);
LazyTensor replace_rows(LazyTensor weight, const std::vector<std::int64_t>& rows, const LazyTensor& values);

}  // namespace shardrun::checkpoint
