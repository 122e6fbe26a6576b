#pragma once

namespace shardrun::config {

enum class Task {
  kClassification,
  kRegression,
  kCausalLm,
  kMaskedLm,
  kSeq2Seq,
  kTokenClassification,
  kMultiLabel
};

}  // namespace shardrun::config
