#include "runtime/zero/gradient_hook.h"

#include <utility>

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

namespace shardrun::zero {

GradientHook::GradientHook(at::Tensor parameter, std::function<void(const at::Tensor& gradient)> take)
    : parameter_(std::move(parameter)), take_(std::move(take)) {
  renew();
}

GradientHook::~GradientHook() { remove(); }

void GradientHook::renew() {
  using torch::autograd::variable_list;
  std::shared_ptr<torch::autograd::Node> current = torch::autograd::impl::grad_accumulator(parameter_);
  if (!current || current == accumulator_) return;
  remove();
  accumulator_ = std::move(current);
  key_ = accumulator_->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [this](const variable_list& outputs, const variable_list& /*inputs*/) {
        const at::Tensor gradient = std::exchange(parameter_.mutable_grad(), {});
        if (gradient.defined()) take_(gradient);
        return outputs;
      }));
}

void GradientHook::remove() {
  if (accumulator_) accumulator_->del_post_hook(key_);
}

}  // namespace shardrun::zero
