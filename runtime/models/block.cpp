#include "runtime/models/block.h"

#include <ATen/ops/empty.h>

namespace shardrun::models {

at::Tensor without_values(c10::IntArrayRef shape, c10::Device device, c10::ScalarType dtype) {
  at::Tensor tensor = at::empty({0}, at::TensorOptions(dtype).device(device));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  tensor.set_requires_grad(true);
  return tensor;
}

}  // namespace shardrun::models
