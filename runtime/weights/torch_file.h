#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/files.h"

namespace shardrun::weights {

/// Where a tensor lies in a file of weights, PyTorch's or safetensors.
struct TensorInfo {
  /// As safetensors spells it: "F32", "I64", ...
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::int64_t numel = 0;
  /// Of the first element, in bytes from the start of the file.
  std::int64_t offset = 0;
  /// In elements. Empty where the tensor is contiguous.
  std::vector<std::int64_t> strides;

  /// Whether its values convert to float.
  bool readable() const { return dtype == "F32" || dtype == "F16" || dtype == "BF16" || dtype == "F64"; }
};

/// Whether a file that begins with these bytes may be one that torch.save wrote.
bool is_torch_file(std::string_view start);

/// Where the tensors are in a state_dict that torch.save wrote, in its zip format or its older one. Every
/// element is inside the file. It reads no values, and runs nothing that the file names. Throws InputError.
std::map<std::string, TensorInfo> list_torch_file(const File& file);

}  // namespace shardrun::weights
