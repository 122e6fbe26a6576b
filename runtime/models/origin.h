#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/state.h"

namespace shardrun::models {

enum class Fill { kZeros, kOnes, kNormal, kSinusoids, kUniform };

/// Where a parameter's first values come from: a file of weights, or else `fill`.
struct Origin {
  Fill fill = Fill::kZeros;
  /// The standard deviation for kNormal, and for kUniform the bound on either side of zero.
  double deviation = 0;
  /// A matrix row that starts as zeros whatever the fill.
  std::optional<std::int64_t> zero_row;
  /// Names in a file that stand for this same tensor.
  std::vector<std::string> tied_names;
  /// Read when the file has none of the parameter's own names.
  std::string fallback_name;
  /// A head is expected to be missing from a file; the body is not.
  bool in_body = true;
  /// Where the vocabulary has grown, its new rows are zeros, and not the mean of the file's.
  bool grows_with_zeros = false;
  /// A linear layer's weight that is [in, out], as in transformers' Conv1D.
  bool transposed = false;
};

/// Elements [begin, begin + out.size()) of a new parameter. Each depends on the seed, the name and its
/// index alone, so that a run does not depend on how the ranks split the parameter.
void fill_fresh(const ParameterShape& parameter, const Origin& origin, std::uint64_t seed, std::int64_t begin,
                std::span<float> out);

}  // namespace shardrun::models
