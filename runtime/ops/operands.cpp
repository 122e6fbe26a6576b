#include "runtime/ops/operands.h"

#include "runtime/base/error.h"
#include "runtime/ops/gpu.h"

namespace shardrun::ops {

Operands::Operands(std::string_view operation, c10::Device device)
    : operation_(operation), device_(device), guard_(device) {}

Backend Operands::backend() const {
  if (device_.is_cpu()) return Backend(cpu_kernels());
  if (device_.is_cuda()) return Backend(gpu_module());
  throw Error("{}: there are no kernels for {}; use a CPU or an NVIDIA GPU", operation_, device_.str());
}

kernels::Type Operands::type_of(std::string_view name, const at::Tensor& tensor) const {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return kernels::Type::kFp32;
    case at::kBFloat16:
      return kernels::Type::kBf16;
    case at::kHalf:
      return kernels::Type::kFp16;
    default:
      throw Error("{}: the type of {} is {}, not fp32, bf16 or fp16", operation_, name,
                  c10::toString(tensor.scalar_type()));
  }
}

void* Operands::start(std::string_view name, const at::Tensor& tensor) const {
  if (!tensor.defined()) throw Error("{}: found no tensor for {}", operation_, name);
  if (tensor.device() != device_) {
    throw Error("{}: found {} on {}, not {}", operation_, name, tensor.device().str(), device_.str());
  }
  if (tensor.numel() > 0 && tensor.storage().data() == nullptr) {
    throw Error("{}: the storage of {} has been released", operation_, name);
  }
  return tensor.data_ptr();
}

void* Operands::flat(std::string_view name, const at::Tensor& tensor, std::int64_t numel) const {
  void* data = start(name, tensor);
  if (tensor.numel() != numel) {
    throw Error("{}: found {} elements in {}, not {}", operation_, tensor.numel(), name, numel);
  }
  if (!tensor.is_contiguous()) throw Error("{}: {} must be contiguous", operation_, name);
  return data;
}

void Operands::expect_type(std::string_view name, const at::Tensor& tensor, c10::ScalarType type) const {
  if (tensor.scalar_type() != type) {
    throw Error("{}: the type of {} is {}, not {}", operation_, name, c10::toString(tensor.scalar_type()),
                c10::toString(type));
  }
}

}  // namespace shardrun::ops
