#include <limits>

#include "runtime/onnx/operators/call.h"

namespace shardrun::onnx {
namespace {

/// Keeps the axes.
using Reduce = at::Tensor (*)(const at::Tensor& input, c10::IntArrayRef axes);

at::Tensor sum(const at::Tensor& x, c10::IntArrayRef axes) { return x.sum(axes, true, x.scalar_type()); }
at::Tensor sum_of_squares(const at::Tensor& x, c10::IntArrayRef axes) { return sum(x.square(), axes); }
at::Tensor l1(const at::Tensor& x, c10::IntArrayRef axes) { return sum(x.abs(), axes); }
at::Tensor log_sum(const at::Tensor& x, c10::IntArrayRef axes) { return sum(x, axes).log(); }
at::Tensor log_sum_exp(const at::Tensor& x, c10::IntArrayRef axes) { return x.logsumexp(axes, true); }

/// Unlike a square root's, its gradient at zero is finite.
at::Tensor l2(const at::Tensor& x, c10::IntArrayRef axes) { return x.to(c10::kFloat).norm(2, axes, true); }

at::Tensor mean(const at::Tensor& x, c10::IntArrayRef axes) {
  return (x.is_floating_point() ? x : x.to(c10::kDouble)).mean(axes, true);
}

at::Tensor multiply(const at::Tensor& x, c10::IntArrayRef axes) {
  at::Tensor result = x;
  for (const std::int64_t axis : axes) result = result.prod(axis, true);
  return result;
}

template <bool kLargest>
at::Tensor extreme(const at::Tensor& x, c10::IntArrayRef axes) {
  if (x.numel() > 0) return kLargest ? x.amax(axes, true) : x.amin(axes, true);
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return x.new_full(sum(x, axes).sizes(), kLargest ? -kInfinity : kInfinity);
}

template <Reduce kReduce>
at::Tensor reduction(const Call& call) {
  const at::Tensor input = wide(call[0]);
  const Shape axes = call.list("axes", 1);
  // A new axis of one element leaves only what the reduction does to each element.
  if (input.dim() == 0 || (axes.empty() && call.flag("noop_with_empty_axes"))) {
    return kReduce(input.unsqueeze(0), {0}).squeeze(0).to(input.scalar_type());
  }
  const Shape reduced = axes.empty() ? axes_from(0, input.dim()) : axes;
  const at::Tensor result = kReduce(input, reduced).to(input.scalar_type());
  return call.flag("keepdims", true) ? result : result.squeeze(reduced);
}

template <Reduce kReduce>
at::Tensor global_pool(const Call& call) {
  return kReduce(wide(call[0]), axes_from(2, call[0].dim()));
}

template <bool kLargest>
at::Tensor position_of_extreme(const Call& call) {
  const std::int64_t axis = call.axis(0);
  const bool last = call.flag("select_last_index");
  const bool keep = call.flag("keepdims", true);
  const at::Tensor input = last ? call[0].flip(axis) : call[0];
  const at::Tensor found = kLargest ? input.argmax(axis, keep) : input.argmin(axis, keep);
  return last ? found.neg().add(input.size(axis) - 1) : found;
}

at::Tensor cumulative_sum(const Call& call) {
  const auto axis = call[1].item<std::int64_t>();
  const bool reverse = call.flag("reverse");
  at::Tensor terms = reverse ? wide(call[0]).flip(axis) : wide(call[0]);
  if (call.flag("exclusive") && terms.size(axis) > 0) {
    terms = terms.roll(1, axis).index_fill(axis, terms.new_zeros({1}, c10::kLong), 0);
  }
  const at::Tensor sums = terms.cumsum(axis, terms.scalar_type());
  return reverse ? sums.flip(axis) : sums;
}

template <bool kLogarithm>
at::Tensor probabilities(const Call& call) {
  return softmax(call[0], call.node.integer("axis", call.opset < 13 ? 1 : -1), call.opset, kLogarithm);
}

at::Tensor unit_length(const Call& call) {
  const at::Tensor input = wide(call[0]);
  const at::Tensor length = input.norm(call.node.integer("p", 2), {call.axis(-1)}, true);
  return input.div(length.where(length.ne(0), 1));
}

constexpr unsigned kCurved = kHostArguments | kKeepsInputs;

constexpr Operator kReductionOperators[] = {
    {"ArgMax", position_of_extreme<true>, kDiscrete},
    {"ArgMin", position_of_extreme<false>, kDiscrete},
    {"CumSum", cumulative_sum, kHostArguments},
    {"GlobalAveragePool", global_pool<mean>},
    {"GlobalMaxPool", global_pool<extreme<true>>, kCurved},
    {"LogSoftmax", probabilities<true>, kKeepsOutput},
    {"LpNormalization", unit_length, kCurved},
    {"ReduceL1", reduction<l1>, kCurved},
    {"ReduceL2", reduction<l2>, kCurved},
    {"ReduceLogSum", reduction<log_sum>, kHostArguments},
    {"ReduceLogSumExp", reduction<log_sum_exp>, kCurved},
    {"ReduceMax", reduction<extreme<true>>, kCurved},
    {"ReduceMean", reduction<mean>, kHostArguments},
    {"ReduceMin", reduction<extreme<false>>, kCurved},
    {"ReduceProd", reduction<multiply>, kCurved},
    {"ReduceSum", reduction<sum>, kHostArguments},
    {"ReduceSumSquare", reduction<sum_of_squares>, kCurved},
    {"Softmax", probabilities<false>, kKeepsOutput},
};

}  // namespace

std::span<const Operator> reduction_operators() { return kReductionOperators; }

}  // namespace shardrun::onnx
