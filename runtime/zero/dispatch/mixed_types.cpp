#include "runtime/zero/dispatch/mixed_types.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

namespace shardrun::zero {
namespace {

using Arguments = std::span<c10::IValue>;

constexpr std::string_view kMatmuls[] = {"addmm",
                                         "addmv",
                                         "baddbmm",
                                         "bilinear",
                                         "bmm",
                                         "conv1d",
                                         "conv2d",
                                         "conv3d",
                                         "conv_transpose1d",
                                         "conv_transpose2d",
                                         "conv_transpose3d",
                                         "dot",
                                         "einsum",
                                         "gru",
                                         "gru_cell",
                                         "linear",
                                         "lstm",
                                         "lstm_cell",
                                         "matmul",
                                         "mm",
                                         "mv",
                                         "rnn_relu",
                                         "rnn_relu_cell",
                                         "rnn_tanh",
                                         "rnn_tanh_cell",
                                         "tensordot"};
/// Some of these accept mixed types, but their backward operators do not.
constexpr std::string_view kLosses[] = {"binary_cross_entropy", "cross_entropy_loss", "huber_loss",
                                        "mse_loss", "nll_loss_nd"};
/// Only the input has to follow the weights; running statistics are written in place.
constexpr std::string_view kNorms[] = {"batch_norm", "group_norm", "instance_norm",
                                       "layer_norm", "prelu",      "rms_norm"};
/// The values take the type of the tensor that they go into.
constexpr std::string_view kScatters[] = {"index_add",      "index_copy", "index_put",
                                          "masked_scatter", "scatter",    "scatter_add"};

bool is_floating(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().is_floating_point();
}

/// A bit for each floating-point type among the values.
unsigned types_among(std::span<const c10::IValue> values) {
  unsigned types = 0;
  for (const c10::IValue& value : values) {
    if (value.isTensorList()) types |= types_among(value.toListRef());
    if (!is_floating(value)) continue;
    const c10::ScalarType type = value.toTensor().scalar_type();
    types |= type == at::kFloat ? 1 : type == at::kHalf ? 2 : type == at::kBFloat16 ? 4 : 8;
  }
  return types;
}

bool mixes_fp32_and_16_bits(Arguments arguments) {
  const unsigned types = types_among(arguments);
  return types == (1 | 2) || types == (1 | 4);
}

void convert(Arguments arguments, c10::ScalarType dtype) {
  for (c10::IValue& argument : arguments) {
    if (is_floating(argument) && argument.toTensor().scalar_type() != dtype) {
      argument = argument.toTensor().to(dtype);
    } else if (argument.isTensorList()) {
      std::vector<at::Tensor> tensors = argument.toTensorVector();
      for (at::Tensor& tensor : tensors) {
        if (tensor.scalar_type() != dtype) tensor = tensor.to(dtype);
      }
      argument = std::move(tensors);
    }
  }
}

}  // namespace

void match_types(const c10::FunctionSchema& schema, Arguments arguments,
                 std::optional<c10::ScalarType> weights) {
  constexpr std::string_view kAten = "aten::";
  std::string_view name = schema.name();
  if (!mixes_fp32_and_16_bits(arguments) || !name.starts_with(kAten)) return;
  // An out= argument must not be converted, or the result would go to the copy.
  if (schema.arguments().back().is_out()) return;
  name.remove_prefix(kAten.size());
  const auto is_among = [&](const auto& names) { return std::ranges::find(names, name) != std::end(names); };

  if (is_among(kMatmuls)) return convert(arguments, weights.value_or(at::kFloat));
  if (is_among(kLosses)) return convert(arguments, at::kFloat);
  if (weights && is_among(kNorms)) return convert(arguments.first(1), *weights);
  // Only the queries, keys and values count, since an fp32 mask is accepted with any of them.
  if (name == "scaled_dot_product_attention" && mixes_fp32_and_16_bits(arguments.first(3))) {
    return convert(arguments, at::kFloat);
  }
  if (name.ends_with('_')) name.remove_suffix(1);
  if (is_among(kScatters)) convert(arguments.subspan(1), arguments.front().toTensor().scalar_type());
}

}  // namespace shardrun::zero
