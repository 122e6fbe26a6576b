#pragma once

#include <cstdint>

#include "kernels/math/quantised.h"
#include "kernels/math/softmax.h"
#include "kernels/optimizers/base/rule.h"

/// What each kernel is given, on either device. Arrays need only their element's alignment.
namespace shardrun::kernels {

enum class Type { kFp32, kBf16, kFp16 };

struct Bf16 {
  std::uint16_t bits;
};

struct Fp16 {
  std::uint16_t bits;
};

/// Calls `visit` with a value of the element type.
template <typename Visit>
void with_type(Type type, Visit visit) {
  switch (type) {
    case Type::kFp32:
      return visit(float{});
    case Type::kBf16:
      return visit(Bf16{});
    case Type::kFp16:
      return visit(Fp16{});
  }
}

struct Convert {
  std::int64_t numel = 0;
  const void* from = nullptr;
  Type from_type = Type::kFp32;
  void* to = nullptr;
  Type to_type = Type::kFp32;
};

/// sum = (sum or 0) + parts[0] + parts[1] + ...; a part may be `sum` itself.
struct Accumulate {
  static constexpr int kMaxParts = 16;

  std::int64_t numel = 0;
  const void* parts[kMaxParts] = {};
  int part_count = 0;
  Type part_type = Type::kFp32;
  float* sum = nullptr;
  bool onto_content = false;

  SHARDRUN_HD bool changes_sum() const { return part_count > 0 || !onto_content; }
};

struct Update {
  std::int64_t numel = 0;
  Rule rule;
  float* master = nullptr;
  const float* gradient = nullptr;
  float* moments[Rule::kMaxMoments] = {};
  /// Optional.
  void* compute = nullptr;
  Type compute_type = Type::kFp32;
};

/// Takes the place of Update::moments for Adam8bit. The pass starts with the first block.
struct QuantisedMoments {
  QuantisedBlock* blocks = nullptr;
  /// These choose the rounding: where the pass starts in its parameter, and a seed for the parameter and
  /// step.
  std::int64_t first_element = 0;
  std::uint64_t seed = 0;
};

/// Sums of squares.
struct LambNorms {
  double master = 0;
  double direction = 0;
};

struct CrossEntropy {
  std::int64_t rows = 0;
  std::int64_t classes = 0;
  /// In elements.
  std::int64_t row_stride = 0;
  /// The backward pass overwrites them with their gradient.
  void* logits = nullptr;
  Type type = Type::kFp32;
  const std::int64_t* labels = nullptr;
  std::int64_t ignored_label = 0;
  /// One per row, from the forward pass to the backward.
  Normalizer* normalizers = nullptr;
};

}  // namespace shardrun::kernels
