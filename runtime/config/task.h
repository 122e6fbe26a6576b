#pragma once

namespace shardrun::config {

enum class Task { kClassification, kRegression, kCausalLm, kMaskedLm };

}  // namespace shardrun::config
