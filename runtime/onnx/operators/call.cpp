#include "runtime/onnx/operators/call.h"

#include <algorithm>
#include <map>
#include <numeric>

#include <ATen/ops/empty.h>

#include "runtime/models/linear.h"
#include "runtime/models/matmuls.h"
#include "runtime/models/operators.h"

namespace shardrun::onnx {

const at::Tensor& Call::operator[](std::size_t input) const {
  if (!has(input)) throw NodeError("it lacks its input number {}", input + 1);
  return inputs[input];
}

double Call::number(std::string_view attribute, double fallback) const {
  const Attribute* found = node.find(attribute);
  return found == nullptr ? fallback : found->numbers.empty() ? 0 : found->numbers[0];
}

std::string Call::text(std::string_view attribute, std::string_view fallback) const {
  const Attribute* found = node.find(attribute);
  return found == nullptr || found->texts.empty() ? std::string(fallback) : found->texts[0];
}

Shape Call::integers(std::string_view attribute, const Shape& fallback) const {
  const Attribute* found = node.find(attribute);
  return found == nullptr ? fallback : found->integers;
}

Shape Call::list(std::string_view attribute, std::size_t input) const {
  return has(input) ? integers_of(inputs[input]) : integers(attribute);
}

std::int64_t Call::axis(std::int64_t fallback) const {
  return wrap_axis(node.integer("axis", fallback), (*this)[0].dim());
}

Tensors invoke(const Operator& op, const Call& call) {
  Tensors results = op.kernel.one != nullptr ? Tensors{op.kernel.one(call)} : op.kernel.many(call);
  results.resize(std::max(results.size(), call.node.outputs.size()));
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (call.wants(i) && !results[i].defined()) throw NodeError("it has no output number {}", i + 1);
  }
  return results;
}

c10::ScalarType scalar_type(DataType type) {
  static const std::map<DataType, c10::ScalarType> integers{
      {DataType::kBool, c10::kBool},   {DataType::kUint8, c10::kByte}, {DataType::kInt8, c10::kChar},
      {DataType::kInt16, c10::kShort}, {DataType::kInt32, c10::kInt},  {DataType::kInt64, c10::kLong}};
  if (float_type(type)) return c10::kFloat;
  if (!integers.contains(type)) throw NodeError("the type {} is not supported", name_of(type));
  return integers.at(type);
}

at::Tensor load(const Tensor& tensor) {
  at::Tensor result = at::empty(tensor.shape, scalar_type(tensor.type));
  if (result.is_floating_point()) {
    tensor.read_floats(0, std::span(result.mutable_data_ptr<float>(), result.numel()));
  } else {
    tensor.read_bytes(0, std::span(static_cast<std::byte*>(result.mutable_data_ptr()), result.nbytes()));
  }
  return result;
}

at::Tensor host_tensor(c10::IntArrayRef values) {
  at::Tensor result = at::empty({std::ssize(values)}, c10::kLong);
  std::ranges::copy(values, result.mutable_data_ptr<std::int64_t>());
  return result;
}

Shape integers_of(const at::Tensor& tensor) {
  const bool ready = tensor.is_cpu() && tensor.scalar_type() == c10::kLong;
  const at::Tensor host = (ready ? tensor : tensor.to(c10::kCPU, c10::kLong)).contiguous();
  const auto* first = host.const_data_ptr<std::int64_t>();
  return {first, first + host.numel()};
}

std::int64_t wrap_axis(std::int64_t axis, std::int64_t rank) {
  if (axis < -rank || axis >= rank) throw NodeError("a tensor of {} dimensions has no axis {}", rank, axis);
  return axis < 0 ? axis + rank : axis;
}

Shape axes_from(std::int64_t first, std::int64_t rank) {
  Shape axes(std::max<std::int64_t>(rank - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

at::Tensor wrap_indices(const at::Tensor& indices, std::int64_t size) {
  at::Tensor longs = indices.to(c10::kLong);
  if (longs.is_cpu() && (longs.numel() == 0 || longs.min().item<std::int64_t>() >= 0)) return longs;
  return longs.add(longs.lt(0), size);
}

bool is_narrow(const at::Tensor& tensor) {
  return tensor.defined() && (tensor.scalar_type() == c10::kHalf || tensor.scalar_type() == c10::kBFloat16);
}

at::Tensor wide(const at::Tensor& tensor) { return is_narrow(tensor) ? tensor.to(c10::kFloat) : tensor; }

Tensors alike(Tensors tensors) {
  const auto is_wide = [](const at::Tensor& one) {
    return one.defined() && one.scalar_type() == c10::kFloat;
  };
  if (std::ranges::any_of(tensors, is_wide)) std::ranges::transform(tensors, tensors.begin(), wide);
  return tensors;
}

c10::ScalarType matmul_result(const at::Tensor& left, const at::Tensor& right) {
  return (is_narrow(right) ? right : left).scalar_type();
}

at::Tensor mixed_matmul(const at::Tensor& left, const at::Tensor& right) {
  const c10::ScalarType type = matmul_result(left, right);
  const c10::ScalarType inner = models::matmul_type(left.device(), type);
  return left.to(inner).matmul(right.to(inner)).to(type);
}

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, bool transposed,
                  Mode mode, bool gives_logits) {
  const bool plain =
      input.dim() >= 2 && input.is_floating_point() && weight.dim() == 2 &&
      input.size(-1) == weight.size(transposed ? 0 : 1) &&
      (!bias.defined() || (bias.dim() == 1 && bias.size(0) == weight.size(transposed ? 1 : 0)));
  if (!plain) {
    const at::Tensor result = mixed_matmul(input, transposed ? weight : weight.t());
    return bias.defined() ? result.add(bias) : result;
  }
  const c10::ScalarType type = matmul_result(input, weight);
  if (mode.trial) {
    Shape shape = input.sizes().vec();
    shape.back() = weight.size(transposed ? 1 : 0);
    return input.new_zeros(shape, type);
  }
  // Even a cast that does nothing would gather a paged parameter.
  const auto cast = [type](const at::Tensor& one) {
    return !one.defined() || one.scalar_type() == type ? one : one.to(type);
  };
  if (gives_logits && !transposed)
    return models::project_onto_words(cast(input), cast(weight), cast(bias), nullptr);
  return models::projected(cast(input), cast(weight), cast(bias), transposed);
}

at::Tensor softmax(const at::Tensor& input, std::int64_t axis, std::int64_t opset, bool logarithm) {
  axis = wrap_axis(axis, input.dim());
  const at::Tensor scores = opset < 13 ? input.flatten(axis) : input;
  return (logarithm ? scores.log_softmax(axis, c10::kFloat) : scores.softmax(axis, c10::kFloat))
      .reshape(input.sizes());
}

}  // namespace shardrun::onnx
