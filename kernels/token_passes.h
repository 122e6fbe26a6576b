#pragma once

#include <cstdint>

#include "kernels/math/activations.h"
#include "kernels/math/dropout.h"
#include "kernels/math/norms.h"
#include "kernels/math/rotation.h"
#include "kernels/passes.h"

// What the kernels between a model's matmuls are given, on either device. Matrices are contiguous,
// with a row for each token, and every untyped array has the pass's type. A null pointer leaves its step out.
//
// Note [Sums by band]: a parameter's gradient is a sum over the rows. A backward pass writes an fp32 sum for
// each band of rows, [bands, width], and AddBands then adds those. The bands depend only on the number of
// rows.
namespace shardrun::kernels {

struct Tokens {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  Type type = Type::kFp32;

  SHARDRUN_HD std::int64_t band_rows() const { return rows <= 16 * 512 ? 16 : (rows + 511) / 512; }
  SHARDRUN_HD std::int64_t bands() const { return (rows + band_rows() - 1) / band_rows(); }
};

/// sum = dropout(input + bias) + residual, and output = norm(sum) x weight + shift.
struct NormForward {
  Tokens tokens;
  const void* input = nullptr;
  const void* bias = nullptr;
  Dropout dropout;
  const void* residual = nullptr;
  /// If null, the input itself is normalised. The norm reads the sum as it was rounded.
  void* sum = nullptr;
  /// If null, there is no norm.
  const void* weight = nullptr;
  const void* shift = nullptr;
  bool centred = true;
  float epsilon = 0;
  void* output = nullptr;
  Moments* moments = nullptr;
};

struct NormBackward {
  Tokens tokens;
  /// The gradient of the output, or without a norm that of the sum.
  const void* gradient = nullptr;
  Dropout dropout;
  /// These five are null if there was no norm.
  const void* weight = nullptr;
  const void* sum = nullptr;
  const Moments* moments = nullptr;
  void* of_sum = nullptr;
  float* weight_bands = nullptr;
  bool centred = true;
  /// Null unless dropout is active.
  void* of_input = nullptr;
  float* shift_bands = nullptr;
  float* bias_bands = nullptr;
};

/// output = curve(input + bias) x factor.
struct Activation {
  Tokens tokens;
  Curve curve = Curve::kGelu;
  const void* input = nullptr;
  const void* bias = nullptr;
  const void* factor = nullptr;
};

struct ActivationGradients {
  const void* of_output = nullptr;
  void* of_input = nullptr;
  void* of_factor = nullptr;
  float* bias_bands = nullptr;
};

/// Each head has 2 x `pairs` columns, and its first half pairs with its second.
struct Rotate {
  Tokens tokens;
  std::int64_t pairs = 0;
  const void* input = nullptr;
  /// Each [rows, pairs].
  const void* cosines = nullptr;
  const void* sines = nullptr;
  /// 1, or -1 to turn back.
  float direction = 1;
  void* output = nullptr;
};

/// See Note [Sums by band].
struct AddBands {
  Tokens tokens;
  const float* bands = nullptr;
  void* total = nullptr;
};

}  // namespace shardrun::kernels
