#pragma once

#include <cstdint>
#include <vector>

#include "runtime/onnx/file/document.h"

namespace shardrun::onnx {

/// Some elements from the start, the middle and the end of a float tensor that is not empty.
class Sample {
 public:
  explicit Sample(const Tensor& tensor);

  const std::vector<float>& values() const { return values_; }
  bool is_uniform() const;
  /// It has both zeros and ones, and nothing else.
  bool is_binary() const;
  /// It has a value that no trained weight does, such as a mask's -10000.
  bool has_huge_value() const;

 private:
  std::vector<float> values_;
};

float element_of(const Tensor& tensor, std::int64_t index);

}  // namespace shardrun::onnx
