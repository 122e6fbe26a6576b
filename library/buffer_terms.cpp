#include "library/buffer_terms.h"

#include <algorithm>
#include <cmath>

#include <ATen/ops/empty.h>

#include "runtime/base/error.h"
#include "runtime/base/state.h"

namespace shardrun::library {
namespace {

constexpr std::size_t kMaxTerms = 3;

/// Exact for both int64 and double.
using Wide = long double;

/// A complex tensor is its pairs of parts.
at::Tensor real_view(const at::Tensor& tensor) {
  return tensor.is_complex() ? tensor.view(-1).view(c10::toRealValueType(tensor.scalar_type())) : tensor;
}

template <typename T>
Terms split(const at::Tensor& host) {
  Terms terms(kMaxTerms, std::vector<float>(host.numel()));
  for (std::int64_t i = 0; i < host.numel(); ++i) {
    Wide rest = host.const_data_ptr<T>()[i];
    for (std::vector<float>& term : terms) {
      term[i] = static_cast<float>(rest);
      rest = std::isfinite(term[i]) ? rest - term[i] : 0;
    }
  }
  while (terms.size() > 1 && std::ranges::count(terms.back(), 0.0F) == host.numel()) terms.pop_back();
  return terms;
}

template <typename T>
at::Tensor sum(const Terms& terms) {
  at::Tensor result = at::empty({std::ssize(terms.front())}, c10::CppTypeToScalarType<T>::value);
  for (std::int64_t i = 0; i < result.numel(); ++i) {
    Wide total = 0;
    for (const std::vector<float>& term : terms) total += term[i];
    result.mutable_data_ptr<T>()[i] = static_cast<T>(total);
  }
  return result;
}

bool has_fractions(const at::Tensor& tensor) { return tensor.is_floating_point() || tensor.is_complex(); }

}  // namespace

std::string term_name(std::size_t index) {
  return index == 0 ? kMasterSlot : fmt::format("remainder{}", index);
}

Terms split_into_terms(const std::string& name, const at::Tensor& buffer) {
  if (buffer.layout() != c10::kStrided || buffer.is_quantized()) {
    throw InputError("the buffer {} is sparse or quantized, which a checkpoint cannot hold", name);
  }
  const at::Tensor host = real_view(buffer.detach().cpu().contiguous());
  return has_fractions(host) ? split<double>(host.to(at::kDouble)) : split<std::int64_t>(host.to(at::kLong));
}

void assign_sum(const Terms& terms, const at::Tensor& buffer) {
  at::Tensor values = has_fractions(buffer) ? sum<double>(terms) : sum<std::int64_t>(terms);
  if (buffer.is_complex()) values = values.view(at::kComplexDouble);
  buffer.copy_(values.view(buffer.sizes()));
}

}  // namespace shardrun::library
