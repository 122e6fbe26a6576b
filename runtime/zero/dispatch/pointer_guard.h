#pragma once

#include <string>

#include <ATen/core/Tensor.h>

namespace shardrun::zero {

/// While access is forbidden, asking the storage for its pointer throws `message`. Without this, code that
/// reads an evicted parameter outside an operator would crash on a null pointer.
void set_access_message(const c10::Storage& storage, const std::string& message);
void forbid_access(const c10::Storage& storage, bool on);

/// A contiguous tensor with a storage of its own that holds no bytes.
at::Tensor placeholder(at::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device);

}  // namespace shardrun::zero
