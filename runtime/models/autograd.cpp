#include "runtime/models/autograd.h"

#include <mutex>
#include <utility>

#include <ATen/Context.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "runtime/base/error.h"

namespace shardrun::models {
namespace {

using torch::autograd::AutogradContext;

struct Closure : torch::CustomClassHolder {
  decltype(Step::backward) backward;
};

struct CustomStep : torch::autograd::Function<CustomStep> {
  static at::Tensor forward(AutogradContext* context, at::TensorList /*inputs*/,
                            const std::function<Step()>& run) {
    Step step = run();
    auto closure = c10::make_intrusive<Closure>();
    closure->backward = std::move(step.backward);
    context->saved_data["closure"] = c10::IValue::make_capsule(std::move(closure));
    return std::move(step.output);
  }

  static std::vector<at::Tensor> backward(AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    const auto closure =
        c10::static_intrusive_pointer_cast<Closure>(context->saved_data["closure"].toCapsule());
    const auto run = std::exchange(closure->backward, nullptr);
    if (!run) throw Error("a model's loss was differentiated twice; run the forward pass again");
    std::vector<at::Tensor> results = run(gradients[0]);
    results.emplace_back();  // For forward()'s last argument.
    return results;
  }
};

at::Tensor random_state(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

/// Winds a device's default generator back for as long as it lives.
class Replay {
 public:
  Replay(c10::Device device, const at::Tensor& state) : device_(device), present_(random_state(device)) {
    set(state);
  }
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay() { set(present_); }

 private:
  void set(const at::Tensor& state) const {
    at::Generator generator = at::globalContext().defaultGenerator(device_);
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }

  c10::Device device_;
  at::Tensor present_;
};

}  // namespace

at::Tensor differentiable(at::TensorList inputs, const std::function<Step()>& forward) {
  return c10::GradMode::is_enabled() ? CustomStep::apply(inputs, forward) : forward().output;
}

at::Tensor recomputed(std::vector<at::Tensor> inputs,
                      const std::function<at::Tensor(at::TensorList)>& function) {
  // Autograd does not know of the parameters inside, and would skip a step whose inputs need no gradient.
  if (!inputs[0].requires_grad()) inputs[0] = inputs[0].detach().requires_grad_();
  const c10::Device device = inputs[0].device();
  return differentiable(inputs, [&] {
    auto backward = [inputs, function, device, state = random_state(device)](const at::Tensor& gradient) {
      // Autograd sums the gradients of an input's uses from the last use to the first, for a leaf as
      // for any tensor, so the bits equal those of a pass without recomputation.
      std::vector<at::Tensor> leaves = inputs;
      for (at::Tensor& leaf : leaves) leaf = leaf.detach().requires_grad_(leaf.requires_grad());
      at::Tensor output;
      {
        const c10::AutoGradMode record(true);
        const Replay replay(device, state);
        output = function(leaves);
      }
      torch::autograd::backward({output}, {gradient});
      for (at::Tensor& leaf : leaves) leaf = at::Tensor(leaf.grad());
      return leaves;
    };
    return Step{function(inputs), std::move(backward)};
  });
}

}  // namespace shardrun::models
