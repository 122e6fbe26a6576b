#include "runtime/zero/dispatch/mixed_types.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

namespace shardrun::zero {
namespace {

using Arguments = std::span<c10::IValue>;
using namespace std::string_view_literals;

constexpr std::array kMatmuls{"addmm"sv,
                              "addmv"sv,
                              "baddbmm"sv,
                              "bilinear"sv,
                              "bmm"sv,
                              "conv1d"sv,
                              "conv2d"sv,
                              "conv3d"sv,
                              "conv_transpose1d"sv,
                              "conv_transpose2d"sv,
                              "conv_transpose3d"sv,
                              "dot"sv,
                              "einsum"sv,
                              "gru"sv,
                              "gru_cell"sv,
                              "linear"sv,
                              "lstm"sv,
                              "lstm_cell"sv,
                              "matmul"sv,
                              "mm"sv,
                              "mv"sv,
                              "rnn_relu"sv,
                              "rnn_relu_cell"sv,
                              "rnn_tanh"sv,
                              "rnn_tanh_cell"sv,
                              "tensordot"sv};
/// Some take the pair, and only their backward operators refuse it.
constexpr std::array kLosses{"binary_cross_entropy"sv, "cross_entropy_loss"sv, "huber_loss"sv, "mse_loss"sv,
                             "nll_loss_nd"sv};
/// Only the input has to follow the weights; running statistics are written in place.
constexpr std::array kNorms{"batch_norm"sv, "group_norm"sv, "instance_norm"sv,
                            "layer_norm"sv, "prelu"sv,      "rms_norm"sv};
/// The values take the type of the tensor that they go into.
constexpr std::array kScatters{"index_add"sv,      "index_copy"sv, "index_put"sv,
                               "masked_scatter"sv, "scatter"sv,    "scatter_add"sv};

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
  // A converted copy would get the result.
  if (schema.arguments().back().is_out()) return;
  name.remove_prefix(kAten.size());
  const auto is_among = [&](const auto& names) { return std::ranges::find(names, name) != names.end(); };

  if (is_among(kMatmuls)) return convert(arguments, weights.value_or(at::kFloat));
  if (is_among(kLosses)) return convert(arguments, at::kFloat);
  if (weights && is_among(kNorms)) return convert(arguments.first(1), *weights);
  // Its mask may be fp32 in any case.
  if (name == "scaled_dot_product_attention" && mixes_fp32_and_16_bits(arguments.first(3))) {
    return convert(arguments, at::kFloat);
  }
  if (name.ends_with('_')) name.remove_suffix(1);
  if (is_among(kScatters)) convert(arguments.subspan(1), arguments.front().toTensor().scalar_type());
}

}  // namespace shardrun::zero
