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

at::Tensor recomputed(const at::Tensor& input, const std::function<at::Tensor(const at::Tensor&)>& function) {
  return differentiable({input}, [&] {
    auto backward = [input, function, state = random_state(input.device())](const at::Tensor& gradient) {
      // Autograd sums the gradients of the input's uses from the last use to the first, for a leaf as
      // for any tensor, so the bits equal those of a pass without recomputation.
      const at::Tensor leaf = input.detach().requires_grad_();
      at::Tensor output;
      {
        const c10::AutoGradMode record(true);
        const Replay replay(input.device(), state);
        output = function(leaf);
      }
      torch::autograd::backward({output}, {gradient});
      return std::vector{leaf.grad()};
    };
    return Step{function(input), std::move(backward)};
  });
}

}  // namespace shardrun::models
