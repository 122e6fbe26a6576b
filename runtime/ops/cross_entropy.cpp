#include "runtime/ops/cross_entropy.h"

#include <tuple>

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include "runtime/base/error.h"
#include "runtime/ops/operands.h"
#include "runtime/ops/registration.h"

namespace shardrun::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool has_separate_contiguous_rows(const at::Tensor& logits) {
  return logits.dim() == 2 &&
         (logits.is_contiguous() || (logits.stride(1) == 1 && logits.stride(0) >= logits.size(1)));
}

kernels::CrossEntropy pass_over(const Operands& operands, const at::Tensor& logits, const at::Tensor& labels,
                                const at::Tensor& normalizers) {
  if (!has_separate_contiguous_rows(logits)) {
    throw Error(
        "cross-entropy: the logits must be a matrix with contiguous rows, but have sizes {} and strides {}",
        c10::str(logits.sizes()), c10::str(logits.strides()));
  }
  const std::int64_t rows = logits.size(0);
  static_assert(sizeof(kernels::Normalizer) == 2 * sizeof(float));
  auto* pairs = operands.flat<float>("the normalizers", normalizers, 2 * rows);
  return {.rows = rows,
          .classes = logits.size(1),
          .row_stride = logits.stride(0),
          .logits = operands.start("the logits", logits),
          .type = operands.type_of("the logits", logits),
          .labels = operands.flat<std::int64_t>("the labels", labels, rows),
          .ignored_label = kIgnoredLabel,
          .normalizers = reinterpret_cast<kernels::Normalizer*>(pairs)};
}

std::tuple<at::Tensor, at::Tensor> run_forward(const at::Tensor& logits, const at::Tensor& labels) {
  const Operands operands("cross-entropy", logits.device());
  const at::TensorOptions fp32 = logits.options().dtype(at::kFloat);
  const at::Tensor loss = at::empty({}, fp32);
  const at::Tensor normalizers = at::empty({labels.numel(), 2}, fp32);
  if (logits.dim() == 2 && labels.numel() != logits.size(0)) {
    throw Error("cross-entropy: there are {} rows of logits, but {} labels", logits.size(0), labels.numel());
  }
  operands.backend().cross_entropy_forward(pass_over(operands, logits, labels, normalizers),
                                           loss.data_ptr<float>());
  return {loss, normalizers};
}

void run_backward(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& normalizers,
                  const at::Tensor& upstream) {
  const Operands operands("cross-entropy", logits.device());
  operands.backend().cross_entropy_backward(pass_over(operands, logits, labels, normalizers),
                                            operands.flat<float>("the upstream gradient", upstream, 1));
  // Any other node that saved the logits now fails, where it would have used their gradient.
  logits.unsafeGetTensorImpl()->bump_version();
}

const Operator<run_forward> kForward(
    "cross_entropy_forward(Tensor logits, Tensor labels) -> (Tensor, Tensor)");
const Operator<run_backward> kBackward(
    "cross_entropy_backward(Tensor(a!) logits, Tensor labels, Tensor normalizers, Tensor upstream) -> ()");

class CrossEntropySum : public torch::autograd::Function<CrossEntropySum> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits, const at::Tensor& labels) {
    const CrossEntropyForward result = cross_entropy_forward(logits, labels);
    context->save_for_backward({logits, labels, result.normalizers});
    return result.loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    if (at::GradMode::is_enabled()) {
      throw Error("the fused cross-entropy has no second derivative; call backward without create_graph");
    }
    // Saved-tensor hooks switch off autograd's own check of versions.
    if (!context->saved_data.emplace("overwritten", true).second) {
      throw Error(
          "the first backward pass of the fused cross-entropy overwrote the logits; run forward again");
    }
    const variable_list saved = context->get_saved_variables();
    cross_entropy_backward(saved[0], saved[1], saved[2], upstream[0]);
    return {saved[0].detach(), at::Tensor()};
  }
};

/// A leaf is a parameter, or the caller's own.
bool would_overwrite_leaf(const at::Tensor& logits) {
  if (!at::GradMode::is_enabled() || !logits.requires_grad()) return false;
  return logits.is_view() ? logits._base().is_leaf() : logits.is_leaf();
}

}  // namespace

CrossEntropyForward cross_entropy_forward(const at::Tensor& logits, const at::Tensor& labels) {
  auto [loss, normalizers] = kForward(logits, labels);
  return {.loss = std::move(loss), .normalizers = std::move(normalizers)};
}

void cross_entropy_backward(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& normalizers,
                            const at::Tensor& upstream) {
  kBackward(logits, labels, normalizers, upstream);
}

at::Tensor cross_entropy_sum(const at::Tensor& logits, const at::Tensor& labels) {
  const bool in_place = has_separate_contiguous_rows(logits) && !would_overwrite_leaf(logits);
  return CrossEntropySum::apply(in_place ? logits : logits.clone(at::MemoryFormat::Contiguous),
                                labels.contiguous());
}

}  // namespace shardrun::ops
