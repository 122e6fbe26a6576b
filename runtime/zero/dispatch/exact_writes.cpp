#include "runtime/zero/dispatch/exact_writes.h"

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>

#include "runtime/zero/dispatch/managed_storage.h"

namespace shardrun::zero {
namespace {

/// They are named and declared like writes, but change no values.
constexpr std::string_view kNotWrites[] = {"aten::requires_grad_", "aten::set_", "aten::resize_"};

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  if (value.isTensorList()) return value.toTensorVector();
  return value.isTensor() && value.toTensor().defined() ? std::vector{value.toTensor()}
                                                        : std::vector<at::Tensor>();
}

template <typename Convert>
void convert_each(c10::IValue& value, const Convert& convert) {
  std::vector<at::Tensor> tensors = tensors_in(value);
  if (tensors.empty()) return;
  std::ranges::transform(tensors, tensors.begin(), convert);
  value = value.isTensor() ? c10::IValue(tensors.front()) : c10::IValue(std::move(tensors));
}

bool has_master(const at::Tensor& tensor) {
  const ManagedStorage* managed = ManagedStorage::of(tensor);
  return managed != nullptr && c10::isReducedFloatingType(tensor.scalar_type()) && managed->has_master();
}

bool writes_only_masters(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().ends_with('_') || arguments.empty()) return false;
  const std::vector<at::Tensor> targets = tensors_in(arguments.front());
  if (targets.empty() || !std::ranges::all_of(targets, has_master)) return false;
  if (!schema.name().starts_with("aten::") || op.hasTag(at::Tag::inplace_view) ||
      std::ranges::find(kNotWrites, schema.name()) != std::end(kNotWrites)) {
    return false;
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if ((alias != nullptr && alias->isWrite()) != (i == 0)) return false;
    // Autograd has to record such a write, or to refuse it.
    if (c10::GradMode::is_enabled() &&
        std::ranges::any_of(tensors_in(arguments[i]), &at::Tensor::requires_grad))
      return false;
  }
  return true;
}

struct Master {
  ManagedStorage* storage;
  at::Tensor before;
  at::Tensor after;
};

}  // namespace

bool write_to_masters(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span arguments = std::span(stack).last(schema.arguments().size());
  if (!writes_only_masters(op, arguments)) return false;

  const std::vector<at::Tensor> targets = tensors_in(arguments.front());
  std::vector<Master> masters;
  const auto master_of = [&](const at::Tensor& tensor) {
    return std::ranges::find(masters, ManagedStorage::of(tensor), &Master::storage);
  };
  for (const at::Tensor& target : targets) {
    if (master_of(target) != masters.end()) continue;
    const at::Tensor values = ManagedStorage::of(target)->read_master();
    masters.push_back({ManagedStorage::of(target), values, values.clone()});
  }
  for (c10::IValue& argument : arguments) {
    convert_each(argument, [&](const at::Tensor& tensor) {
      if (!c10::isReducedFloatingType(tensor.scalar_type())) return tensor;
      const auto master = master_of(tensor);
      if (master == masters.end()) return tensor.to(at::kFloat);
      return master->after.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    });
  }
  op.callBoxed(stack);

  if (!schema.returns().empty()) stack.back() = targets.front();
  const bool copied = schema.name().ends_with("copy_") || schema.name() == "aten::index_put_";
  for (const Master& master : masters) master.storage->write_master(master.before, master.after, copied);
  for (const at::Tensor& target : targets) {
    if (!target.is_inference()) target.unsafeGetTensorImpl()->bump_version();
  }
  return true;
}

}  // namespace shardrun::zero
