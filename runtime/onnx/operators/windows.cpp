// Convolution and pooling.

#include <algorithm>
#include <limits>

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution.h>

#include "runtime/models/matmuls.h"
#include "runtime/onnx/operators/call.h"

namespace shardrun::onnx {
namespace {

/// How a window moves over the axes after the second.
struct Window {
  Shape kernel;
  Shape strides;
  Shape dilations;
  Shape before;
  Shape after;

  std::int64_t rank() const { return std::ssize(kernel); }
  std::int64_t span(std::int64_t i) const { return (kernel[i] - 1) * dilations.at(i) + 1; }
};

Window window_of(const Call& call, const Shape& kernel) {
  const Shape ones(kernel.size(), 1);
  Window window{kernel, call.integers("strides", ones), call.integers("dilations", ones)};
  const Shape pads = call.integers("pads", Shape(2 * kernel.size(), 0));
  const std::string automatic = call.text("auto_pad", "NOTSET");
  for (std::int64_t i = 0; i < window.rank(); ++i) {
    const std::int64_t size = call[0].size(i + 2);
    const std::int64_t stride = window.strides.at(i);
    if (stride < 1) throw NodeError("its stride is {}", stride);
    if (automatic.starts_with("SAME")) {
      const std::int64_t total =
          std::max<std::int64_t>((size - 1) / stride * stride + window.span(i) - size, 0);
      window.before.push_back(automatic == "SAME_UPPER" ? total / 2 : total - total / 2);
      window.after.push_back(total - window.before[i]);
    } else {
      window.before.push_back(pads.at(i));
      window.after.push_back(pads.at(i + window.rank()));
    }
  }
  return window;
}

at::Tensor padded(const at::Tensor& input, const Shape& before, const Shape& after,
                  const c10::Scalar& value) {
  Shape from_the_back;
  for (std::size_t i = before.size(); i-- > 0;)
    from_the_back.insert(from_the_back.end(), {before[i], after[i]});
  return at::constant_pad_nd(input, from_the_back, value);
}

at::Tensor convolve(const Call& call) {
  const Window window = window_of(call, call[1].sizes().slice(2).vec());
  const c10::ScalarType type = matmul_result(call[0], call[1]);
  const c10::ScalarType inner = models::matmul_type(call[0].device(), type);
  const bool even = window.before == window.after;
  const Shape zeros(window.rank(), 0);
  const at::Tensor input = even ? call[0] : padded(call[0], window.before, window.after, 0);
  const at::Tensor bias = call.has(2) ? call[2].to(inner) : at::Tensor();
  return at::convolution(input.to(inner), call[1].to(inner), bias, window.strides,
                         even ? window.before : zeros, window.dilations, /*transposed=*/false, zeros,
                         call.node.integer("group", 1))
      .to(type);
}

/// The elements of each window, along a new last axis. With ceil_mode a last window may reach `beyond` the
/// padding.
at::Tensor windows_of(const Call& call, const at::Tensor& input, const c10::Scalar& padding,
                      const c10::Scalar& beyond) {
  const Window window = window_of(call, call.integers("kernel_shape"));
  Shape overhang(window.rank(), 0);
  for (std::int64_t i = 0; i < window.rank() && call.flag("ceil_mode"); ++i) {
    const std::int64_t reach = window.before[i] + input.size(i + 2);
    const std::int64_t room = reach + window.after[i] - window.span(i);
    const std::int64_t last = (room + window.strides[i] - 1) / window.strides[i] * window.strides[i];
    if (last < reach) overhang[i] = last - room;
  }
  at::Tensor result =
      padded(padded(input, window.before, window.after, padding), Shape(window.rank(), 0), overhang, beyond);
  for (std::int64_t i = 0; i < window.rank(); ++i) {
    result = result.unfold(i + 2, window.span(i), window.strides[i])
                 .slice(-1, 0, std::nullopt, window.dilations[i]);
  }
  return result.flatten(-window.rank());
}

at::Tensor average_pool(const Call& call) {
  const at::Tensor input = wide(call[0]);
  const at::Tensor counts =
      windows_of(call, input.new_ones(input.sizes()), call.node.integer("count_include_pad", 0), 0);
  return windows_of(call, input, 0, 0).sum(-1).div(counts.sum(-1));
}

Tensors max_pool(const Call& call) {
  const at::Tensor input = call[0].is_floating_point() ? call[0] : call[0].to(c10::kFloat);
  constexpr double kLowest = -std::numeric_limits<double>::infinity();
  const auto [values, winners] = windows_of(call, input, kLowest, kLowest).max(-1);
  if (!call.wants(1)) return {values.to(call[0].scalar_type())};
  Shape order = axes_from(0, input.dim());
  if (call.flag("storage_order")) std::reverse(order.begin() + 2, order.end());
  const at::Tensor places =
      at::arange(input.numel(), winners.options()).reshape(input.permute(order).sizes()).permute(order);
  return {values.to(call[0].scalar_type()),
          windows_of(call, places, -1, -1).gather(-1, winners.unsqueeze(-1)).squeeze(-1)};
}

constexpr Operator kWindowOperators[] = {
    {"AveragePool", average_pool},
    {"Conv", convolve, kKeepsInputs},
    {"MaxPool", max_pool, kKeepsOutput},
};

}  // namespace

std::span<const Operator> window_operators() { return kWindowOperators; }

}  // namespace shardrun::onnx
