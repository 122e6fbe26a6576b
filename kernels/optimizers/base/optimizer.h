#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "kernels/math/host_device.h"

// Note [An optimizer is one file]
// The build takes each header in kernels/optimizers for an optimizer, so nothing else has to list it.
// adagrad.h is the shortest one to copy. A file such as sign_sgd.h defines the struct SignSgd, which has:
//   describe()    Its names and its hyperparameters.
//   kMoments      The names of the fp32 arrays that it keeps, divided by spaces. They start as zeros.
//   data members  The coefficients of one step, which are the same for every element.
//   prepare()     Sets the coefficients, on the host.
//   update()      Steps one element, on either device; see Note [Shared formulas]. It is given the fp32
//                 weight, the unscaled and clipped gradient, and one argument for each moment. The padding of
//                 a shard goes through it too, so zeros must stay zeros.
// If the last moment is not always needed, add keeps_last_moment() and an update() without it, as in sgd.h.
namespace shardrun::kernels {

struct Hyperparameter {
  /// A number is at least 0, a fraction is also below 1, and a switch is 0 or 1. A choice is a position among
  /// `choices`.
  enum Type { kNumber, kFraction, kSwitch, kChoice };
  /// Which of optim_args, a DeepSpeed file and a Python parameter group may set it.
  enum Scope { kEverywhere, kDeepSpeedAndPython, kPython };

  /// As torch.optim spells it, with beta1 and beta2 for betas. The job has keys of its own for those two,
  /// for lr and weight_decay, and for the eps of an optimizer with betas. Any other goes in optim_args.
  std::string_view name;
  Type type;
  double fallback;
  /// For docs/keys.md.
  std::string_view meaning;
  Scope scope = kEverywhere;
  /// Words, divided by spaces.
  std::string_view choices;
};

using enum Hyperparameter::Type;

/// Gives a hyperparameter's present value, by its name.
using Hyperparameters = std::function<double(std::string_view)>;

/// How a parameter is updated.
enum class Method {
  /// By the optimizer's update(), over fp32 moments.
  kElementwise,
  /// By Adam8bit's, over blocks of 8-bit moments.
  kQuantised,
  /// As one or more of Muon's matrices.
  kOrthogonal,
};

struct Description {
  /// Checkpoints record it, so it must not change.
  std::string_view name;
  /// The values of `optim`, DeepSpeed's values of `type`, and the classes of torch.optim that have the same
  /// formula. Each list is divided by spaces.
  std::string_view optim_names;
  std::string_view deepspeed_types;
  std::string_view torch_classes;
  std::vector<Hyperparameter> hyperparameters;
  /// Optional: says why the values cannot go together, or returns "". {NAME} quotes a value with its source.
  const char* (*conflict)(const Hyperparameters&) = nullptr;
  /// For the parameters that suit it, which optim::method_for() chooses. The others are element-wise.
  Method method = Method::kElementwise;
};

struct Step {
  /// The number of updates of this parameter, this one included.
  std::int64_t count = 1;
  /// Unscales and clips in one. The kernel multiplies the gradient by it before it calls update().
  float gradient_scale = 1;
  /// Lamb only.
  float trust_ratio = 1;
  /// Muon only: the shape of the matrix.
  std::int64_t rows = 1;
  std::int64_t columns = 1;

  /// How much of its true value an average that started at zero has reached.
  double bias(double beta) const { return 1 - std::pow(beta, static_cast<double>(count)); }
};

/// A running average: keep x old + gain x new. The gain is rounded on its own, because 1 - 0.999f is off
/// by one part in 80,000.
struct Average {
  float keep;
  float gain;

  static Average keeping(double beta) { return {static_cast<float>(beta), static_cast<float>(1 - beta)}; }

  template <typename F>
  SHARDRUN_HD F operator()(F average, F value) const {
    return keep * average + gain * value;
  }
};

/// Padding has no gradient, and must stay zero even when epsilon is.
template <typename F>
SHARDRUN_HD F divide_or_zero(F dividend, F divisor) {
  return divisor == 0.0F ? F{} : dividend / divisor;
}

template <typename F>
SHARDRUN_HD F sign(F x) {
  return x > 0.0F ? F{} + 1.0F : (x < 0.0F ? F{} - 1.0F : x);
}

}  // namespace shardrun::kernels
