#pragma once

#include <string>

#include <ATen/core/Tensor.h>

namespace shardrun::zero {

/// What a use of the storage's pointer throws while that is forbidden. A null pointer would crash instead.
void set_access_message(const c10::Storage& storage, const std::string& message);
void forbid_access(const c10::Storage& storage, bool on);

/// A contiguous tensor with a storage of its own that holds no bytes.
at::Tensor placeholder(at::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device);

}  // namespace shardrun::zero
