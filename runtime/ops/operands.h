#pragma once

#include <cstdint>
#include <string_view>

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "runtime/ops/backend.h"

namespace shardrun::ops {

/// Turns tensors into a kernel's pointers. Kernels check nothing, so this throws an Error for whatever they
/// could not take. The device is the current one for as long as this object lives.
class Operands {
 public:
  /// `operation` is a literal, for messages.
  Operands(std::string_view operation, c10::Device device);

  /// Throws InputError if the kernels for this device cannot be loaded.
  Backend backend() const;

  /// Throws unless the type is fp32, bf16 or fp16. `name` is what a message calls the tensor, here and below.
  kernels::Type type_of(std::string_view name, const at::Tensor& tensor) const;

  /// Returns the address of the first element, whatever the layout.
  void* start(std::string_view name, const at::Tensor& tensor) const;

  /// The data of a contiguous tensor of `numel` elements.
  void* flat(std::string_view name, const at::Tensor& tensor, std::int64_t numel) const;

  template <typename T>
  T* flat(std::string_view name, const at::Tensor& tensor, std::int64_t numel) const {
    void* data = flat(name, tensor, numel);
    expect_type(name, tensor, c10::CppTypeToScalarType<T>::value);
    return static_cast<T*>(data);
  }

  void expect_type(std::string_view name, const at::Tensor& tensor, c10::ScalarType type) const;

 private:
  std::string_view operation_;
  c10::Device device_;
  c10::DeviceGuard guard_;
};

}  // namespace shardrun::ops
