#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

namespace shardrun::models {

struct Step {
  at::Tensor output;
  /// From the output's gradient to the inputs'; an undefined one adds nothing. It runs once, and what it
  /// captured is then freed. It must not capture the output, which would keep both alive for ever.
  std::function<std::vector<at::Tensor>(const at::Tensor& gradient)> backward;
};

/// Drops the undefined tensors from a list of operands or gradients, some of which are optional.
inline std::vector<at::Tensor> defined_among(std::vector<at::Tensor> operands) {
  std::erase_if(operands, [](const at::Tensor& operand) { return !operand.defined(); });
  return operands;
}

/// Runs `forward` without recording it, and records its own backward function in its place.
at::Tensor differentiable(at::TensorList inputs, const std::function<Step()>& forward);

/// `function(inputs)`, keeping only the inputs, and running it again with the same random numbers in the
/// backward pass. The parameters that it uses get their gradients from a nested backward pass.
at::Tensor recomputed(std::vector<at::Tensor> inputs,
                      const std::function<at::Tensor(at::TensorList)>& function);

}  // namespace shardrun::models
