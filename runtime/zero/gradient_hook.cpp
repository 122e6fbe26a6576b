#include "runtime/zero/gradient_hook.h"

#include <memory>
#include <utility>

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

namespace shardrun::zero {

GradientHook::GradientHook(const at::Tensor& parameter,
                           std::function<void(const at::Tensor& gradient)> take) {
  using torch::autograd::variable_list;
  // A parameter holds its accumulator only weakly, so this keeps it.
  auto accumulator = torch::autograd::impl::grad_accumulator(parameter);
  const std::uintptr_t key =
      accumulator->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
          [parameter, take = std::move(take)](const variable_list& outputs, const variable_list& /*inputs*/) {
            const at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
            if (gradient.defined()) take(gradient);
            return outputs;
          }));
  remove_ = [accumulator = std::move(accumulator), key] { accumulator->del_post_hook(key); };
}

GradientHook::~GradientHook() { remove_(); }

}  // namespace shardrun::zero
