#include "runtime/models/linear.h"

#include <algorithm>
#include <utility>

#include "runtime/models/autograd.h"
#include "runtime/models/lora.h"
#include "runtime/models/matmuls.h"
#include "runtime/models/operators.h"
#include "runtime/zero/dispatch/managed_storage.h"

namespace shardrun::models {
namespace {

auto backward_of(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, bool transposed,
                 const std::shared_ptr<at::Tensor>& tied_gradient) {
  // Only the weight's gradient needs the input's values.
  return [weight, bias, transposed, tied_gradient, passes_on = input.requires_grad(),
          input = weight.requires_grad() ? input : at::Tensor()](const at::Tensor& gradient) {
    std::vector<at::Tensor> results(bias.defined() ? 3 : 2);
    // The input's gradient comes first, so that stage 3 can evict the weight before making one of its size.
    if (passes_on) results[0] = times(gradient, weight, {.right = transposed});
    if (weight.requires_grad()) {
      zero::DirectAccess* access = tied_gradient ? nullptr : zero::DirectAccess::to(weight);
      const at::Tensor place = access != nullptr ? access->gradient_buffer() : at::Tensor();
      (tied_gradient ? *tied_gradient : results[1]) =
          times(transposed ? input : gradient, transposed ? gradient : input, {.left = true}, {}, place);
    }
    if (bias.defined() && bias.requires_grad()) results[2] = gradient.sum(0);
    return results;
  };
}

at::Tensor project_rows(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                        bool transposed) {
  return differentiable(defined_among({input, weight, bias}), [&] {
    return Step{times(input, weight, {.right = !transposed}, bias),
                backward_of(input, weight, bias, transposed, nullptr)};
  });
}

}  // namespace

at::Tensor project_onto_words(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                              const std::shared_ptr<at::Tensor>& tied_gradient) {
  return differentiable(defined_among({input, weight, bias}), [&] {
    return Step{logits_of(input, weight, bias),
                backward_of(input, weight, bias, /*transposed=*/false, tied_gradient)};
  });
}

at::Tensor projected(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     bool transposed) {
  if (input.dim() == 2) return project_rows(input, weight, bias, transposed);
  const at::Tensor output = project_rows(input.reshape({-1, input.size(-1)}), weight, bias, transposed);
  std::vector<std::int64_t> shape = input.sizes().vec();
  shape.back() = output.size(1);
  return output.view(shape);
}

Footprint projection_footprint(Extent& extent, std::int64_t out, bool trains) {
  const Extent input = extent;
  extent.width = out;
  const auto scratch = [&](std::int64_t rows, std::int64_t columns, std::int64_t depth) {
    return ops::matmul_scratch_bytes(input.device, input.dtype, rows, columns, depth);
  };
  const std::int64_t most =
      std::max({scratch(input.tokens, out, input.width), scratch(input.tokens, input.width, out),
                scratch(out, input.width, input.tokens)});
  const std::int64_t kept = trains ? input.bytes() : 0;
  return {kept, kept + input.bytes() + extent.bytes() + most};
}

BlockPtr linear(Blueprint& blueprint, const std::string& name, const LinearOptions& options) {
  std::vector<std::int64_t> shape = {options.out, options.in};
  if (options.transposed) std::swap(shape[0], shape[1]);
  const Origin origin = {.fill = options.uniform ? Fill::kUniform : Fill::kNormal,
                         .deviation = options.deviation.value_or(blueprint.deviation())};
  const ParameterId weight = blueprint.add({.parameter = {name + ".weight", shape}, .origin = origin});
  blueprint[weight].origin.transposed = options.transposed;
  std::optional<ParameterId> bias;
  if (options.bias) {
    bias = blueprint.add({.parameter = {name + ".bias", {options.out}},
                          .decays = false,
                          .origin = options.uniform ? blueprint[weight].origin : Origin()});
  }
  const std::optional<Factors> factors =
      add_factors(blueprint, name, Layer::kLinear, options.in, options.out);
  const auto extend = [=](Deferred input, const Pass& pass) -> Deferred {
    const at::Tensor values = materialize(std::move(input));
    if (factors)
      return {adapted_linear(values, pass[weight], pass[bias], options.transposed, *factors, pass)};
    return {values, pass[weight], options.transposed, pass[bias]};
  };
  const auto footprint = [=, trains = !blueprint[weight].frozen](Extent& extent) {
    const Extent input = extent;
    const Footprint base = projection_footprint(extent, options.out, trains);
    return factors ? with_factors(base, input, *factors) : base;
  };
  return make_fusing_block({extend, footprint});
}

}  // namespace shardrun::models
