#include "runtime/zero/gradients/gradient_hook.h"

#include <memory>
#include <utility>

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "runtime/zero/dispatch/engine_lock.h"

namespace shardrun::zero {

GradientHook::GradientHook(at::Tensor parameter, std::function<void(const at::Tensor& gradient)> take)
    : parameter_(std::move(parameter)), take_(std::move(take)) {
  renew();
}

GradientHook::~GradientHook() { remove(); }

void GradientHook::renew() {
  using torch::autograd::variable_list;
  compat::NodePointer current = torch::autograd::impl::grad_accumulator(parameter_);
  if (!current || current == accumulator_) return;
  remove();
  accumulator_ = std::move(current);
  key_ = accumulator_->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [this](const variable_list& outputs, const variable_list& /*inputs*/) {
        const EngineLock lock;
        const at::Tensor gradient = std::exchange(parameter_.mutable_grad(), {});
        if (gradient.defined()) take_(gradient);
        return outputs;
      }));
}

bool GradientHook::is_only_reader() const {
  namespace autograd = torch::autograd;
  // A pass for some inputs alone, as autograd.grad() makes, has a list of them.
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  return wanted != nullptr && wanted->empty() && !c10::GradMode::is_enabled() && parameter_.requires_grad() &&
         accumulator_ && accumulator_->pre_hooks().empty() && accumulator_->post_hooks().size() == 1 &&
         autograd::impl::hooks(parameter_).empty() && !autograd::impl::post_acc_grad_hooks(parameter_);
}

void GradientHook::remove() {
  if (accumulator_) accumulator_->del_post_hook(key_);
}

}  // namespace shardrun::zero
