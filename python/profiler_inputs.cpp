#include "profiler_inputs.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include "shardrun/threads.h"

namespace shardrun {
namespace {

// LibTorch has no call that changes what later observers see. An explicit instantiation may name a private
// member, and fails to compile if that is ever renamed.
c10::ArrayRef<const c10::IValue>& inputs_of(at::RecordFunction& record);

template <auto kMember>
struct Inputs {
  friend c10::ArrayRef<const c10::IValue>& inputs_of(at::RecordFunction& record) { return record.*kMember; }
};

template struct Inputs<&at::RecordFunction::inputs_>;

/// It takes no lock, since it runs on every thread, even those that the engine waits for. So a parameter
/// counts though it is gathered: another thread may be about to evict it.
bool may_lack_address(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage() || tensor.is_nested()) return false;
  if (tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return false;
  if (tensor.key_set().has(threads::interceptor_key())) return true;
  try {
    // The engine's own views and the placeholders do not carry the key.
    tensor.storage().data();
    return false;
  } catch (const c10::Error&) {
    return true;
  }
}

bool needs_stand_in(const c10::IValue& value) {
  if (value.isTensor()) return may_lack_address(value.toTensor());
  return value.isTensorList() && std::ranges::any_of(value.toListRef(), needs_stand_in);
}

c10::IValue shown(const c10::IValue& value) {
  if (!needs_stand_in(value)) return value;
  if (value.isTensorList()) {
    c10::List<at::Tensor> tensors;
    for (const c10::IValue& element : value.toListRef()) tensors.push_back(shown(element).toTensor());
    return tensors;
  }
  const at::Tensor& tensor = value.toTensor();
  auto stand_in = c10::make_intrusive<c10::TensorImpl>(
      c10::DispatchKeySet(tensor.options().computeDispatchKey()), tensor.dtype(), tensor.device());
  stand_in->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  return at::Tensor(std::move(stand_in));
}

struct ShownInputs : at::ObserverContext {
  std::vector<c10::IValue> values;
};

/// Global observers run in the order of their coming, and before those of a thread.
std::unique_ptr<at::ObserverContext> replace_inputs(const at::RecordFunction& record) {
  auto& inputs = inputs_of(const_cast<at::RecordFunction&>(record));
  if (std::ranges::none_of(inputs, needs_stand_in)) return nullptr;
  auto context = std::make_unique<ShownInputs>();
  for (const c10::IValue& value : inputs) context->values.push_back(shown(value));
  inputs = c10::ArrayRef<const c10::IValue>(context->values.data(), context->values.size());
  return context;
}

}  // namespace

void show_profiler_stand_ins(bool on) {
  static std::optional<at::CallbackHandle> observer;
  if (on && !observer) observer = at::addGlobalCallback(at::RecordFunctionCallback(replace_inputs));
  if (!on && observer) at::removeCallback(*std::exchange(observer, std::nullopt));
}

}  // namespace shardrun
