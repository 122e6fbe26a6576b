// Operators that read, make or rearrange shapes. What they make from sizes alone is on the host.

#include <algorithm>
#include <cmath>

#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>

#include "runtime/onnx/operators/call.h"
#include "runtime/onnx/operators/fused.h"

namespace shardrun::onnx {
namespace {

std::int64_t clamp_position(std::int64_t position, std::int64_t size, std::int64_t low, std::int64_t high) {
  return std::max(low, std::min(position < 0 ? position + size : position, high));
}

at::Tensor shape(const Call& call) {
  const std::int64_t rank = call[0].dim();
  const std::int64_t start = clamp_position(call.node.integer("start", 0), rank, 0, rank);
  const std::int64_t end = clamp_position(call.node.integer("end", rank), rank, start, rank);
  return host_tensor(call[0].sizes().slice(start, end - start));
}

at::Tensor reshape(const Call& call) {
  Shape sizes = integers_of(call[1]);
  for (std::int64_t i = 0; i < std::ssize(sizes); ++i) {
    if (sizes[i] == 0 && !call.flag("allowzero")) sizes[i] = call[0].size(i);
  }
  return call[0].reshape(sizes);
}

at::Tensor to_matrix(const Call& call) {
  const c10::IntArrayRef sizes = call[0].sizes();
  const std::int64_t axis = clamp_position(call.node.integer("axis", 1), call[0].dim(), 0, call[0].dim());
  return call[0].reshape(
      {c10::multiply_integers(sizes.slice(0, axis)), c10::multiply_integers(sizes.slice(axis))});
}

at::Tensor squeeze(const Call& call) {
  const Shape axes = call.list("axes", 1);
  return axes.empty() ? call[0].squeeze() : call[0].squeeze(axes);
}

at::Tensor unsqueeze(const Call& call) {
  Shape axes = call.list("axes", 1);
  for (std::int64_t& axis : axes) axis = wrap_axis(axis, call[0].dim() + std::ssize(axes));
  std::ranges::sort(axes);
  at::Tensor result = call[0];
  for (const std::int64_t axis : axes) result = result.unsqueeze(axis);
  return result;
}

at::Tensor transpose(const Call& call) {
  Shape reversed = axes_from(0, call[0].dim());
  std::ranges::reverse(reversed);
  return call[0].permute(call.integers("perm", reversed));
}

Tensors split(const Call& call) {
  const std::int64_t axis = call.axis(0);
  Shape sizes = call.list("split", 1);
  if (sizes.empty()) {
    const auto count = std::max<std::int64_t>(std::ssize(call.node.outputs), 1);
    std::int64_t left = call[0].size(axis);
    for (const std::int64_t most = (left + count - 1) / count; std::ssize(sizes) < count;
         left -= sizes.back()) {
      sizes.push_back(std::min(most, left));
    }
  }
  return call[0].split_with_sizes(sizes, axis);
}

/// SequenceAt of SplitToSequence: the tensor, how to split it, and the position.
at::Tensor split_at(const Call& call) {
  const std::int64_t axis = call.axis(0);
  const Shape sizes = call.has(1) ? integers_of(call[1]) : Shape{1};
  const bool listed = call.has(1) && call[1].dim() > 0;
  const Tensors parts = listed ? call[0].split_with_sizes(sizes, axis) : call[0].split(sizes[0], axis);
  const at::Tensor& part = parts[wrap_axis(call[2].item<std::int64_t>(), std::ssize(parts))];
  return call.has(1) || call.flag("keepdims", true) ? part : part.squeeze(axis);
}

at::Tensor slice(const Call& call) {
  const Shape starts = call.list("starts", 1);
  const Shape ends = call.list("ends", 2);
  const Shape axes = call.list("axes", 3);
  const Shape steps = call.list("steps", 4);
  at::Tensor result = call[0];
  for (std::int64_t i = 0; i < std::ssize(starts); ++i) {
    const std::int64_t axis = axes.empty() ? i : axes.at(i);
    const std::int64_t step = steps.empty() ? 1 : steps.at(i);
    const std::int64_t size = result.size(axis);
    if (step >= 0) {
      result = result.slice(axis, starts[i], ends.at(i), std::min(step, size + 1));
    } else {
      const std::int64_t start = clamp_position(starts[i], size, 0, size - 1);
      const std::int64_t end = clamp_position(ends.at(i), size, -1, size - 1);
      result =
          result.slice(axis, end + 1, start + 1).flip(axis).slice(axis, 0, size, -std::max(step, -size - 1));
    }
  }
  return result;
}

/// For each position of a padded axis, the position that it repeats.
Shape padded_positions(const std::string& mode, std::int64_t size, std::int64_t before, std::int64_t after) {
  if (size == 0) throw NodeError("an empty axis has nothing to repeat");
  if (mode != "edge" && mode != "wrap" && mode != "reflect")
    throw NodeError("its mode {:?} is not supported", mode);
  const std::int64_t period = mode == "wrap" ? size : std::max<std::int64_t>(2 * size - 2, 1);
  Shape positions;
  for (std::int64_t i = -before; i < size + after; ++i) {
    const std::int64_t phase = (i % period + period) % period;
    const std::int64_t repeated = phase < size ? phase : period - phase;
    positions.push_back(mode == "edge" ? std::clamp<std::int64_t>(i, 0, size - 1) : repeated);
  }
  return positions;
}

at::Tensor pad(const Call& call) {
  const Shape pads = call.list("pads", 1);
  const std::string mode = call.text("mode", "constant");
  const Shape axes = call.has(3) ? integers_of(call[3]) : axes_from(0, call[0].dim());
  const c10::Scalar value = call.has(2) ? call[2].item() : c10::Scalar(call.number("value", 0));
  at::Tensor result = value.toDouble() == 0 ? call[0] : wide(call[0]);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t axis = wrap_axis(axes[i], result.dim());
    const std::int64_t before = pads.at(i);
    const std::int64_t after = pads.at(i + axes.size());
    if (before == 0 && after == 0) continue;
    if (mode == "constant") {
      Shape from_the_back(2 * (result.dim() - 1 - axis), 0);
      from_the_back.insert(from_the_back.end(), {before, after});
      result = at::constant_pad_nd(result, from_the_back, value);
    } else {
      const at::Tensor positions = host_tensor(padded_positions(mode, result.size(axis), before, after));
      result = result.index_select(axis, positions.to(result.device()));
    }
  }
  return result;
}

at::Tensor constant_of_shape(const Call& call) {
  const Attribute* value = call.node.find("value");
  const at::Tensor element = value != nullptr && value->tensor ? load(*value->tensor) : at::full({}, 0.0);
  return element.reshape({}).expand(integers_of(call[0]));
}

at::Tensor range(const Call& call) {
  const auto start = call[0].item<double>();
  const auto step = call[2].item<double>();
  if (step == 0) throw NodeError("its step is 0");
  const auto count =
      static_cast<std::int64_t>(std::max(std::ceil((call[1].item<double>() - start) / step), 0.0));
  const c10::ScalarType type = call[0].is_floating_point() ? c10::kFloat : call[0].scalar_type();
  return at::arange(count, type).mul(call[2].item()).add(call[0].item());
}

at::Tensor eye_like(const Call& call) {
  const c10::ScalarType type = call.node.find("dtype") != nullptr
                                   ? scalar_type(static_cast<DataType>(call.node.integer("dtype", 0)))
                                   : call[0].scalar_type();
  const std::int64_t diagonal = call.node.integer("k", 0);
  return at::full(call[0].sizes(), 1, type).triu(diagonal).tril(diagonal);
}

at::Tensor triangle(const Call& call) {
  const std::int64_t diagonal = call.has(1) ? call[1].item<std::int64_t>() : 0;
  return call.flag("upper", true) ? call[0].triu(diagonal) : call[0].tril(diagonal);
}

constexpr unsigned kRearranges = kMoves | kHostArguments;

constexpr Operator kShapeOperators[] = {
    {"Concat", [](const Call& c) { return at::cat(alike(c.inputs), c.node.integer("axis", 0)); }, kMoves},
    {"ConstantOfShape", constant_of_shape, kDiscrete},
    {"Expand", [](const Call& c) { return c[0].expand(at::infer_size(c[0].sizes(), integers_of(c[1]))); },
     kRearranges},
    {"EyeLike", eye_like, kDiscrete},
    {"Flatten", to_matrix, kRearranges},
    {"Pad", pad, kRearranges},
    {"Range", range, kDiscrete | kHostArguments},
    {"Reshape", reshape, kRearranges},
    {"Shape", shape, kDiscrete},
    {"Size", [](const Call& c) { return at::full({}, c[0].numel(), c10::kLong); }, kDiscrete},
    {"Slice", slice, kRearranges},
    {"Split", split, kRearranges},
    {"Squeeze", squeeze, kRearranges},
    {"Tile", [](const Call& c) { return c[0].repeat(integers_of(c[1])); }, kRearranges},
    {"Transpose", transpose, kRearranges},
    {"Trilu", triangle, kHostArguments},
    {"Unsqueeze", unsqueeze, kRearranges},
    {kSplitAt, split_at, kRearranges},
};

}  // namespace

std::span<const Operator> shape_operators() { return kShapeOperators; }

}  // namespace shardrun::onnx
