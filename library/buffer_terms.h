#pragma once

#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

/// A checkpoint holds fp32 alone. A buffer of a wider type, such as a 64-bit counter, is the exact sum of
/// up to three fp32 terms: its master, and what that leaves over.
namespace shardrun::library {

using Terms = std::vector<std::vector<float>>;

/// The slot of a term.
std::string term_name(std::size_t index);

/// Throws InputError for a tensor that has no such terms.
Terms split_into_terms(const std::string& name, const at::Tensor& buffer);
void assign_sum(const Terms& terms, const at::Tensor& buffer);

}  // namespace shardrun::library
