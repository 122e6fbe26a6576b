// On a thread that uses an engine, LibTorch's CPU matmuls go to our kernel wherever that is faster. The key
// lies below autograd, autocast and every mode, so that nothing but the arithmetic is replaced.

#include <optional>

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/baddbmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/mm_ops.h>
#include <torch/library.h>

#include "runtime/compat/torch.h"
#include "runtime/ops/matmul.h"
#include "runtime/zero/dispatch/interceptor.h"

namespace shardrun::library {
namespace {

c10::DispatchKeySet below(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

/// Unset for whatever LibTorch had better do, or refuse in its own words.
std::optional<at::Tensor> own_matmul(c10::DispatchKeySet keys, std::int64_t rank, const at::Tensor& left,
                                     const at::Tensor& right, double scale, const at::Tensor& addend) {
  const c10::ScalarType dtype = left.scalar_type();
  if (below(keys) != c10::DispatchKeySet(c10::DispatchKey::CPU) || !zero::intercepting() ||
      !ops::has_own_matmul(c10::kCPU, dtype) || right.scalar_type() != dtype || left.dim() != rank ||
      right.dim() != rank || left.size(-1) != right.size(-2) ||
      (rank == 3 && left.size(0) != right.size(0)) || compat::has_names(left) || compat::has_names(right) ||
      scale == 0) {
    return std::nullopt;
  }
  // Packing does not pay for a few rows or columns, but in 16 bits LibTorch packs too, or runs a scalar loop.
  constexpr std::int64_t kLeast = 8;
  if (dtype == c10::kFloat && std::min(left.size(-2), right.size(-1)) < kLeast) return std::nullopt;
  c10::DimVector shape(left.sizes());
  shape.back() = right.size(-1);
  if (addend.defined() && (addend.scalar_type() != dtype || !at::is_expandable_to(addend.sizes(), shape))) {
    return std::nullopt;
  }
  at::Tensor result = at::detail::empty_cpu(shape, dtype);
  ops::cpu_matmul(left, right, static_cast<float>(scale), addend, result);
  return result;
}

template <typename Operator, std::int64_t kRank>
at::Tensor multiply(c10::DispatchKeySet keys, const at::Tensor& left, const at::Tensor& right) {
  const std::optional<at::Tensor> result = own_matmul(keys, kRank, left, right, 1, {});
  return result ? *result : Operator::redispatch(below(keys), left, right);
}

template <typename Operator, std::int64_t kRank>
at::Tensor multiply_add(c10::DispatchKeySet keys, const at::Tensor& addend, const at::Tensor& left,
                        const at::Tensor& right, const at::Scalar& beta, const at::Scalar& alpha) {
  const bool plain =
      !alpha.isComplex() && !alpha.isSymbolic() && !beta.isSymbolic() && !beta.isBoolean() && beta.equal(1);
  const std::optional<at::Tensor> result =
      plain ? own_matmul(keys, kRank, left, right, alpha.toDouble(), addend) : std::nullopt;
  return result ? *result : Operator::redispatch(below(keys), addend, left, right, beta, alpha);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  library.impl("mm", TORCH_FN((multiply<at::_ops::mm, 2>)));
  library.impl("bmm", TORCH_FN((multiply<at::_ops::bmm, 3>)));
  library.impl("addmm", TORCH_FN((multiply_add<at::_ops::addmm, 2>)));
  library.impl("baddbmm", TORCH_FN((multiply_add<at::_ops::baddbmm, 3>)));
}

}  // namespace shardrun::library
