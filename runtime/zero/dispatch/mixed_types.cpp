#include "runtime/zero/dispatch/mixed_types.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <optional>
#include <span>
#include <string_view>

#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/zero/dispatch/arguments.h"
#include "runtime/zero/dispatch/derived_weights.h"

namespace shardrun::zero {
namespace {

using Arguments = std::span<c10::IValue>;

// clang-format off
constexpr std::string_view kMatmuls[] = {
    "addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "einsum", "inner", "linalg_matmul", "linalg_multi_dot",
    "matmul", "mm", "mv", "tensordot", "_grouped_mm",
    "bilinear", "linear", "embedding_bag", "_native_multi_head_attention", "_transformer_encoder_layer_fwd",
    "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "convolution",
    "gru", "gru_cell", "lstm", "lstm_cell", "rnn_relu", "rnn_relu_cell", "rnn_tanh", "rnn_tanh_cell"};
constexpr std::string_view kNorms[] = {
    "batch_norm", "group_norm", "instance_norm", "layer_norm", "native_layer_norm", "prelu", "rms_norm"};
constexpr std::string_view kScatters[] = {
    "index_add", "index_copy", "index_put", "index_reduce", "masked_scatter", "put", "scatter", "scatter_add",
    "scatter_reduce"};
// clang-format on

/// One call of an operator, whose arguments lie on the dispatcher's stack.
class TypedCall {
 public:
  TypedCall(const c10::OperatorHandle& op, Arguments arguments, TypeSet types)
      : op_(op), schema_(op.schema()), arguments_(arguments), types_(types) {}

  /// Applies the first four rules of Note [Mixed types]. Returns the type that the result must be given.
  std::optional<c10::ScalarType> convert_ahead() const {
    if (!types_.mixed()) {
      types_.only_16_bits() ? narrow_fill_value() : narrow_promoted_weight();
      return std::nullopt;
    }
    std::string_view name = schema_.name();
    constexpr std::string_view kAten = "aten::";
    if (!name.starts_with(kAten)) return std::nullopt;
    name.remove_prefix(kAten.size());
    if (name.ends_with('_')) name.remove_suffix(1);
    // Nearly all element-wise operators promote by themselves.
    if (op_.hasTag(at::Tag::pointwise) && name != "lerp") return std::nullopt;
    const auto is_among = [&](const auto& names) {
      return std::ranges::find(names, name) != std::end(names);
    };

    if (is_among(kNorms)) return convert_norm();
    if (name == "scaled_dot_product_attention") {
      convert_attention();
    } else if (is_among(kMatmuls)) {
      convert(written_type().value_or(weights_type().value_or(types_.wide())));
    } else if (is_among(kScatters)) {
      convert(written_type().value_or(arguments_.front().toTensor().scalar_type()));
    } else if (name == "lerp" || op_.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU) ||
               op_.hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA)) {
      convert_after_refusal();
    }
    return std::nullopt;
  }

  /// Whether a second call with other types could succeed, and would do what the first was meant to.
  bool may_retry() const {
    // Autocast has rules for the operators that lack 16-bit kernels, such as cdist and the FFTs.
    const bool suspect = types_.only_16_bits() ? op_.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU)
                                               : types_.mixed() && TypeSet(arguments_).mixed();
    if (!suspect || op_.hasTag(at::Tag::inplace_view)) return false;
    // A view must be of the tensor itself. Of a list that is written, a part may be done already.
    for (std::size_t i = 0; i < arguments_.size(); ++i) {
      const c10::AliasInfo* alias = schema_.arguments()[i].alias_info();
      if (alias != nullptr && (!alias->isWrite() || arguments_[i].isList())) return false;
    }
    return true;
  }

  void convert_after_refusal() const { convert(written_type().value_or(types_.wide())); }

 private:
  /// The schemas of the batch norms do not declare that they update their running statistics.
  bool is_written(std::size_t index) const {
    const c10::Argument& argument = schema_.arguments()[index];
    return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
           argument.name() == "running_mean" || argument.name() == "running_var";
  }

  const at::Tensor* floating(std::size_t index) const {
    const c10::IValue& value = arguments_[index];
    return value.isTensor() && TypeSet::counts(value.toTensor()) ? &value.toTensor() : nullptr;
  }

  std::optional<c10::ScalarType> written_type() const {
    for (std::size_t i = 0; i < arguments_.size(); ++i) {
      if (floating(i) != nullptr && is_written(i)) return floating(i)->scalar_type();
    }
    return std::nullopt;
  }

  /// What a layer such as linear or conv2d was given as its weight, or null.
  const at::Tensor* weight_argument() const {
    for (std::size_t i = 0; i < arguments_.size(); ++i) {
      if (floating(i) != nullptr && schema_.arguments()[i].name() == "weight") return floating(i);
    }
    return nullptr;
  }

  std::optional<c10::ScalarType> weights_type() const {
    std::optional<c10::ScalarType> type;
    for_each_tensor(arguments_, [&](const at::Tensor& tensor) {
      if (!type) type = weight_type(tensor);
    });
    const at::Tensor* weight = weight_argument();
    return !type && weight != nullptr && weight->element_size() == 2 ? weight->scalar_type() : type;
  }

  /// A weight times an fp32 mask is fp32. With fp32 inputs too, the whole model would run in that type.
  void narrow_promoted_weight() const {
    const std::string_view name = schema_.name();
    // A compiled graph calls aten::convolution, and relies on the types that it was traced with.
    if (name != "aten::linear" && !(name.starts_with("aten::conv") && name.ends_with('d'))) return;
    const at::Tensor* weight = weight_argument();
    const std::optional<c10::ScalarType> type = weight == nullptr ? std::nullopt : weight_type(*weight);
    if (type && *type != weight->scalar_type() && !schema_.is_mutable()) convert(*type);
  }

  /// A model may take the lowest value from its fp32 input's type, and mask 16-bit scores with it.
  void narrow_fill_value() const {
    if (arguments_.size() != 3 || !arguments_[2].isDouble() ||
        arguments_[2].toDouble() != std::numeric_limits<float>::lowest() ||
        !schema_.name().starts_with("aten::masked_fill")) {
      return;
    }
    arguments_[2] = types_.narrow() == at::kHalf
                        ? static_cast<double>(std::numeric_limits<at::Half>::lowest())
                        : static_cast<double>(std::numeric_limits<at::BFloat16>::lowest());
  }

  void convert_attention() const {
    const at::Tensor& values = arguments_[2].toTensor();
    // A GPU's fused kernels take one 16-bit type for all, though an fp32 rotary table has widened the
    // queries.
    if (!values.is_cpu() && values.element_size() == 2) return convert(values.scalar_type());
    if (TypeSet(arguments_.first(3)).mixed()) return convert(types_.wide());
    // The CPU's kernels take an fp32 mask with any queries.
    if (arguments_[3].toTensor().scalar_type() != at::kFloat) convert(values.scalar_type());
  }

  std::optional<c10::ScalarType> convert_norm() const {
    const at::Tensor* weight = weight_argument();
    const std::optional<c10::ScalarType> result =
        weight != nullptr && (weight->element_size() == 2 || weight_type(*weight))
            ? std::optional(weight->scalar_type())
            : std::nullopt;
    const c10::ScalarType type = written_type().value_or(types_.wide());
    // The kernels take a 16-bit input beside fp32 weights, which spares a copy of it.
    const at::Tensor& input = arguments_.front().toTensor();
    const bool input_stays =
        type == at::kFloat && result.value_or(input.scalar_type()) == input.scalar_type();
    convert(type, input_stays ? 1 : 0);
    return result;
  }

  /// An argument that is written stays, or the result would go to the copy.
  void convert(c10::ScalarType type, std::size_t first = 0) const {
    const auto converted = [&](const at::Tensor& tensor) {
      return TypeSet::counts(tensor) && tensor.scalar_type() != type ? tensor.to(type) : tensor;
    };
    for (std::size_t i = first; i < arguments_.size(); ++i) {
      c10::IValue& argument = arguments_[i];
      if (is_written(i)) continue;
      if (argument.isTensor()) {
        argument = converted(argument.toTensor());
      } else if (argument.isTensorList()) {
        std::vector<at::Tensor> tensors = argument.toTensorVector();
        std::ranges::transform(tensors, tensors.begin(), converted);
        argument = std::move(tensors);
      }
    }
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  Arguments arguments_;
  /// As the caller gave them.
  TypeSet types_;
};

/// An operator checks its types before it writes, so a refused call has changed nothing. If the failure had
/// another cause, the second call reports that.
void redispatch_or_retry(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack,
                         Arguments arguments) {
  const c10::SmallVector<c10::IValue, 8> kept(arguments.begin(), arguments.end());
  const std::size_t below = stack->size() - kept.size();
  try {
    return op.redispatchBoxed(keys, stack);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    stack->resize(below);
    stack->insert(stack->end(), kept.begin(), kept.end());
  }
  const TypeSet given(kept);
  TypedCall(op, std::span(*stack).last(kept.size()), given).convert_after_refusal();
  op.redispatchBoxed(keys, stack);
  // Only a kernel was missing. A compiled graph expects the type that the kernel would have given.
  if (!given.only_16_bits()) return;
  for (c10::IValue& result : std::span(*stack).subspan(below)) {
    if (result.isTensor() && TypeSet::counts(result.toTensor()))
      result = result.toTensor().to(given.narrow());
  }
}

}  // namespace

void redispatch_with_matching_types(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                    torch::jit::Stack* stack, TypeSet types) {
  const Arguments arguments = std::span(*stack).last(op.schema().arguments().size());
  const Derivation derivation(op, arguments);
  const TypedCall call(op, arguments, types);
  // The key is there only if autocast is on and has a rule for this operator.
  const bool autocast = keys.has_any(c10::autocast_dispatch_keyset);
  const std::optional<c10::ScalarType> result_type = autocast ? std::nullopt : call.convert_ahead();
  if (!autocast && call.may_retry()) {
    redispatch_or_retry(op, keys, stack, arguments);
  } else {
    op.redispatchBoxed(keys, stack);
  }
  const Arguments results = std::span(*stack).last(op.schema().returns().size());
  if (result_type) results.front() = results.front().toTensor().to(*result_type);
  derivation.remember(results);
}

}  // namespace shardrun::zero
