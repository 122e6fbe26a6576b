#include "runtime/optim/newton_schulz.h"

#include <ATen/ops/baddbmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>

#include "runtime/ops/gpu.h"
#include "runtime/ops/matmul.h"

namespace shardrun::optim {
namespace {

// Keller Jordan's quintic, which is PyTorch's default.
constexpr double kLinear = 3.4445;
constexpr double kCubic = -4.7750;
constexpr double kQuintic = 2.0315;

/// Returns beta x addend + alpha x left x right, summed in fp32 and rounded once. Without an addend, alpha
/// must be 1.
at::Tensor multiply_add(const at::Tensor& addend, double beta, const at::Tensor& left,
                        const at::Tensor& right, double alpha) {
  const auto widened = [](const at::Tensor& x) { return x.defined() ? x.to(at::kFloat) : x; };
  if (ops::has_own_matmul(left.device(), at::kBFloat16)) {
    at::Tensor result = at::empty({left.size(0), left.size(1), right.size(2)}, left.options());
    ops::cpu_matmul(left, right, static_cast<float>(alpha),
                    addend.defined() ? widened(addend).mul_(beta) : addend, result);
    return result;
  }
  const auto in_library = [&](const at::Tensor& start, const at::Tensor& first, const at::Tensor& second) {
    return start.defined() ? at::baddbmm(start, first, second, beta, alpha) : first.bmm(second);
  };
  // Older GPUs cannot multiply bf16.
  if (left.is_cuda() && ops::gpu_properties(left.device()).major < 8)
    return in_library(widened(addend), widened(left), widened(right)).to(at::kBFloat16);
  return in_library(addend, left, right);
}

}  // namespace

void orthogonalise(const config::OptimizerConfig& config, const at::Tensor& matrices) {
  matrices.div_(
      at::linalg_vector_norm(matrices, 2, {1, 2}, /*keepdim=*/true).clamp_min_(config.get("ns_eps")));
  // A wide matrix has the smaller Gram matrix.
  const at::Tensor wide = matrices.size(1) > matrices.size(2) ? matrices.mT() : matrices;
  at::Tensor x = wide;
  for (int step = 0; step < config.get("ns_steps"); ++step) {
    const at::Tensor gram = multiply_add({}, 0, x, x.mT(), 1);
    x = multiply_add(x, kLinear, multiply_add(gram, kCubic, gram, gram, kQuintic), x, 1);
  }
  wide.copy_(x);
}

}  // namespace shardrun::optim
