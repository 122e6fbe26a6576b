#include "runtime/ops/tokens.h"

#include <optional>
#include <tuple>
#include <vector>

#include <c10/util/accumulate.h>

#include "runtime/base/error.h"
#include "runtime/base/profile.h"
#include "runtime/ops/operands.h"
#include "runtime/ops/registration.h"

namespace shardrun::ops {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

/// The operands of a pass over the rows of `input`, which all have its type.
class Rows {
 public:
  Rows(std::string_view operation, const Tensor& input)
      : operands_(operation, input.device()), input_(input) {
    const c10::IntArrayRef sizes = input.sizes();
    tokens_ = {.rows = sizes.empty() ? 1 : c10::multiply_integers(sizes.slice(0, sizes.size() - 1)),
               .width = sizes.empty() ? 1 : sizes.back(),
               .type = operands_.type_of("the input", input)};
  }

  Backend backend() const { return operands_.backend(); }
  const kernels::Tokens& tokens() const { return tokens_; }

  /// Null for a tensor that is not there.
  const void* read(std::string_view name, const Optional& tensor, std::int64_t numel) {
    if (!tensor) return nullptr;
    operands_.expect_type(name, *tensor, input_.scalar_type());
    return operands_.flat(name, read_.emplace_back(tensor->contiguous()), numel);
  }
  const void* matrix(std::string_view name, const Optional& tensor) {
    return read(name, tensor, input_.numel());
  }
  const void* vector(std::string_view name, const Optional& tensor) {
    return read(name, tensor, tokens_.width);
  }

  kernels::Moments* moments(const Tensor& pairs) const {
    static_assert(sizeof(kernels::Moments) == 2 * sizeof(float));
    if (!pairs.defined()) return nullptr;
    return reinterpret_cast<kernels::Moments*>(operands_.flat<float>("the moments", pairs, 2 * tokens_.rows));
  }

  Tensor new_matrix(bool wanted = true) const { return wanted ? input_.new_empty(input_.sizes()) : Tensor(); }

  /// See Note [Sums by band].
  Tensor new_bands(bool wanted) const {
    return wanted ? input_.new_empty({tokens_.bands(), tokens_.width}, c10::kFloat) : Tensor();
  }

  Tensor total_of(const Tensor& bands) const {
    if (!bands.defined()) return {};
    Tensor total = input_.new_empty({tokens_.width});
    backend().add_bands({tokens_, bands.const_data_ptr<float>(), total.data_ptr()});
    return total;
  }

 private:
  Operands operands_;
  Tensor input_;
  kernels::Tokens tokens_;
  std::vector<Tensor> read_;
};

template <typename T = void>
T* data_of(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

/// Returns the sum, the output and the moments. The first is undefined if it would equal the input, and the
/// others if there is no weight.
std::tuple<Tensor, Tensor, Tensor> run_norm(const Tensor& input, const Optional& bias, double dropout,
                                            std::int64_t seed, const Optional& residual,
                                            const Optional& weight, const Optional& shift, double epsilon,
                                            bool centred) {
  const profile::Span span("norm");
  Rows rows("norm", input);
  const Tensor sum = rows.new_matrix(bias || dropout != 0 || residual || !weight);
  const Tensor output = rows.new_matrix(weight.has_value());
  const Tensor moments = weight ? input.new_empty({rows.tokens().rows, 2}, c10::kFloat) : Tensor();
  rows.backend().norm_forward({.tokens = rows.tokens(),
                               .input = rows.matrix("the input", input),
                               .bias = rows.vector("the bias", bias),
                               .dropout = Dropout{dropout, seed}.for_kernel(),
                               .residual = rows.matrix("the residual", residual),
                               .sum = data_of(sum),
                               .weight = rows.vector("the weight", weight),
                               .shift = rows.vector("the shift", shift),
                               .centred = centred,
                               .epsilon = static_cast<float>(epsilon),
                               .output = data_of(output),
                               .moments = rows.moments(moments)});
  return {sum, output, moments};
}

/// The gradients of the sum, the input, the bias, the weight and the shift. Each of the first two is
/// undefined where it equals the one before it.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> run_norm_backward(
    const Tensor& gradient, double dropout, std::int64_t seed, const Optional& weight, const Optional& sum,
    const Optional& moments, bool biased, bool shifted, bool centred) {
  const profile::Span span("norm backward");
  if (weight && !(sum && moments)) throw Error("norm: the backward pass needs the sum and its moments");
  Rows rows("norm", gradient);
  const kernels::Dropout mask = Dropout{dropout, seed}.for_kernel();
  const Tensor of_sum = rows.new_matrix(weight.has_value());
  const Tensor of_input = rows.new_matrix(mask.active());
  const Tensor bias_bands = rows.new_bands(biased);
  const Tensor weight_bands = rows.new_bands(weight.has_value());
  const Tensor shift_bands = rows.new_bands(weight && shifted);
  rows.backend().norm_backward({.tokens = rows.tokens(),
                                .gradient = rows.matrix("the gradient", gradient),
                                .dropout = mask,
                                .weight = rows.vector("the weight", weight),
                                .sum = rows.matrix("the sum", sum),
                                .moments = rows.moments(moments.value_or(Tensor())),
                                .of_sum = data_of(of_sum),
                                .weight_bands = data_of<float>(weight_bands),
                                .centred = centred,
                                .of_input = data_of(of_input),
                                .shift_bands = data_of<float>(shift_bands),
                                .bias_bands = data_of<float>(bias_bands)});
  return {of_sum, of_input, rows.total_of(bias_bands), rows.total_of(weight_bands),
          rows.total_of(shift_bands)};
}

kernels::Activation describe(Rows& rows, std::int64_t curve, const Tensor& input, const Optional& bias,
                             const Optional& factor) {
  if (curve < 0 || curve > static_cast<std::int64_t>(Curve::kSilu))
    throw Error("activation: there is no curve {}", curve);
  return {.tokens = rows.tokens(),
          .curve = static_cast<Curve>(curve),
          .input = rows.matrix("the input", input),
          .bias = rows.vector("the bias", bias),
          .factor = rows.matrix("the factor", factor)};
}

Tensor run_activation(std::int64_t curve, const Tensor& input, const Optional& bias, const Optional& factor) {
  const profile::Span span("activation");
  Rows rows("activation", input);
  Tensor output = rows.new_matrix();
  rows.backend().activation_forward(describe(rows, curve, input, bias, factor), output.data_ptr());
  return output;
}

std::tuple<Tensor, Tensor, Tensor> run_activation_backward(const Tensor& gradient, std::int64_t curve,
                                                           const Tensor& input, const Optional& bias,
                                                           const Optional& factor) {
  const profile::Span span("activation backward");
  Rows rows("activation", input);
  const Tensor of_input = rows.new_matrix();
  const Tensor of_factor = rows.new_matrix(factor.has_value());
  const Tensor bias_bands = rows.new_bands(bias.has_value());
  rows.backend().activation_backward(describe(rows, curve, input, bias, factor),
                                     {.of_output = rows.matrix("the gradient", gradient),
                                      .of_input = data_of(of_input),
                                      .of_factor = data_of(of_factor),
                                      .bias_bands = data_of<float>(bias_bands)});
  return {of_input, rows.total_of(bias_bands), of_factor};
}

Tensor run_rotate(const Tensor& input, const Tensor& angles, bool back) {
  const profile::Span span("rotate");
  Rows rows("rotation", input);
  const std::int64_t pairs = angles.size(-1);
  if (pairs == 0 || rows.tokens().width % (2 * pairs) != 0) {
    throw Error("rotation: {} columns are not heads of {} pairs", rows.tokens().width, pairs);
  }
  const std::int64_t numel = rows.tokens().rows * pairs;
  const auto* table = static_cast<const std::byte*>(rows.read("the angles", angles, 2 * numel));
  Tensor output = rows.new_matrix();
  rows.backend().rotate({.tokens = rows.tokens(),
                         .pairs = pairs,
                         .input = rows.matrix("the input", input),
                         .cosines = table,
                         .sines = table + numel * angles.element_size(),
                         .direction = back ? -1.0F : 1.0F,
                         .output = output.data_ptr()});
  return output;
}

const Operator<run_norm> kNorm(
    "norm(Tensor input, Tensor? bias, float dropout, int seed, Tensor? residual, Tensor? weight, Tensor? "
    "shift, "
    "float epsilon, bool centred) -> (Tensor, Tensor, Tensor)");
const Operator<run_norm_backward> kNormBackward(
    "norm_backward(Tensor gradient, float dropout, int seed, Tensor? weight, Tensor? sum, Tensor? moments, "
    "bool biased, bool shifted, bool centred) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
const Operator<run_activation> kActivation(
    "activation(int curve, Tensor input, Tensor? bias, Tensor? factor) -> Tensor");
const Operator<run_activation_backward> kActivationBackward(
    "activation_backward(Tensor gradient, int curve, Tensor input, Tensor? bias, Tensor? factor) "
    "-> (Tensor, Tensor, Tensor)");
const Operator<run_rotate> kRotate("rotate(Tensor input, Tensor angles, bool back) -> Tensor");

}  // namespace

NormForward norm_forward(const Blend& blend, const Norm& norm) {
  auto [sum, output, moments] = kNorm(blend.input, if_defined(blend.bias), blend.dropout.probability,
                                      blend.dropout.seed, if_defined(blend.residual), if_defined(norm.weight),
                                      if_defined(norm.shift), norm.epsilon, norm.centred);
  NormRecord record = {.dropout = blend.dropout, .biased = blend.bias.defined()};
  if (!norm.weight.defined()) return {std::move(sum), std::move(record)};
  record.shifted = norm.shift.defined();
  record.centred = norm.centred;
  record.weight = norm.weight;
  record.sum = sum.defined() ? sum : blend.input;
  record.moments = std::move(moments);
  return {std::move(output), std::move(record)};
}

NormGradients norm_backward(const NormRecord& record, const Tensor& gradient) {
  auto [of_sum, of_input, of_bias, of_weight, of_shift] = kNormBackward(
      gradient, record.dropout.probability, record.dropout.seed, if_defined(record.weight),
      if_defined(record.sum), if_defined(record.moments), record.biased, record.shifted, record.centred);
  if (!of_sum.defined()) of_sum = gradient;
  return {of_input.defined() ? of_input : of_sum, of_bias, of_sum, of_weight, of_shift};
}

Tensor activation_forward(const Activation& activation) {
  return kActivation(static_cast<std::int64_t>(activation.curve), activation.input,
                     if_defined(activation.bias), if_defined(activation.factor));
}

ActivationGradients activation_backward(const Activation& activation, const Tensor& gradient) {
  return std::make_from_tuple<ActivationGradients>(
      kActivationBackward(gradient, static_cast<std::int64_t>(activation.curve), activation.input,
                          if_defined(activation.bias), if_defined(activation.factor)));
}

Tensor rotate(const Tensor& input, const Tensor& angles, bool back) { return kRotate(input, angles, back); }

}  // namespace shardrun::ops
