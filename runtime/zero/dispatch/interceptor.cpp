#include "runtime/zero/dispatch/interceptor.h"

#include <optional>
#include <utility>

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>
#include <torch/library.h>

#include "runtime/zero/dispatch/arguments.h"
#include "runtime/zero/dispatch/embedding.h"
#include "runtime/zero/dispatch/engine_lock.h"
#include "runtime/zero/dispatch/exact_writes.h"
#include "runtime/zero/dispatch/managed_storage.h"
#include "runtime/zero/dispatch/mixed_types.h"
#include "runtime/zero/dispatch/raw_pointers.h"
#include "runtime/zero/rounds/plain_mode.h"
#include "runtime/zero/rounds/user_collectives.h"

// These are declared here because their header includes every operator's.
namespace at::autocast {
TORCH_API bool is_autocast_cache_enabled();
TORCH_API void set_autocast_cache_enabled(bool enabled);
}  // namespace at::autocast

namespace shardrun::zero {
namespace {

using Arguments = std::span<c10::IValue>;

/// LibTorch has no call that adds a key to a tensor, but a derived class may name the member.
struct TensorKeys : c10::TensorImpl {
  static constexpr auto kMember = &TensorKeys::key_set_;
};

/// Tensors, autograd and autocast as PyTorch has them, without a mode, a subclass or a transform.
constexpr c10::DispatchKeySet kOrdinaryKeys =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
    c10::DispatchKeySet({c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::BackendSelect});

/// Whether this thread is inside an operator for which pass_on() has taken the key from the thread.
thread_local bool inside_operator = false;

bool has_parameters(Arguments arguments) {
  bool found = false;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    // The key comes first, because another thread may be changing the storage until the lock is taken.
    found = found || is_intercepted_everywhere(tensor) || ManagedStorage::of(tensor) != nullptr;
  });
  return found;
}

/// Pins the parameters among one operator's arguments, for as long as it lives.
class Pins {
 public:
  Pins() = default;
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins() {
    for (ManagedStorage* managed : writing_) managed->end_write(/*succeeded=*/false);
    for (ManagedStorage* managed : pinned_) managed->unpin();
  }

  bool empty() const { return pinned_.empty(); }

  template <typename FindUse>
  void add(const c10::IValue& value, const FindUse& find_use) {
    if (value.isList()) {
      for (const c10::IValue& element : value.toListRef()) add(element, find_use);
    }
    ManagedStorage* managed = value.isTensor() ? ManagedStorage::of(value.toTensor()) : nullptr;
    if (managed == nullptr) return;
    const ManagedStorage::Use use = find_use();
    managed->pin(use);
    // Pinning for a view need not gather, so the copy inside to() or reshape() must come here too. A view
    // that is older than the sharding lacks the key.
    if (use == ManagedStorage::Use::kView && !is_intercepted_everywhere(value.toTensor()))
      intercept_everywhere(value.toTensor());
    pinned_.push_back(managed);
    if (use == ManagedStorage::Use::kWrite) to_write_.push_back(managed);
  }

  /// Call this after the last round before the operator, since a round may gather a pinned unit again.
  void begin_writes() {
    for (ManagedStorage* managed : to_write_) {
      if (managed->begin_write()) writing_.push_back(managed);
    }
  }

  /// Finds all the changes before it publishes any, since publishing one may overwrite the next one's copy.
  void publish_writes() {
    const auto written = std::exchange(writing_, {});
    for (ManagedStorage* managed : written) managed->end_write(/*succeeded=*/true);
    for (ManagedStorage* managed : written) managed->publish();
  }

 private:
  c10::SmallVector<ManagedStorage*, 8> pinned_;
  c10::SmallVector<ManagedStorage*, 2> to_write_;
  c10::SmallVector<ManagedStorage*, 2> writing_;
};

ManagedStorage::Use use_of(const c10::OperatorHandle& op, const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  if (alias == nullptr) return ManagedStorage::Use::kRead;
  return alias->isWrite() && !op.hasTag(at::Tag::inplace_view) ? ManagedStorage::Use::kWrite
                                                               : ManagedStorage::Use::kView;
}

/// Returns what stands in for the result of an operator that must not run on a parameter.
std::optional<at::Tensor> substitute(const std::string& name, Arguments arguments) {
  // It would move an RNN's weights into one new storage.
  if (name == "aten::_cudnn_rnn_flatten_weight") return arguments[0].toTensorVector().front().new_empty({0});
  // numpy() and tolist() take their pointer from this operator's result.
  if (name != "aten::resolve_neg") return std::nullopt;
  return tensor_for_array(arguments[0].toTensor());
}

/// Runs aten::embedding on only the rows in use, if it can; see Note [Embeddings by row]. It declines indices
/// on a GPU, since reading them would wait for the device.
std::optional<at::Tensor> embed_by_rows(c10::DispatchKeySet keys, Arguments arguments) {
  const c10::DispatchKeySet plain =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
      c10::DispatchKeySet({c10::DispatchKey::CPU, c10::DispatchKey::BackendSelect});
  const at::Tensor& embedding = arguments[0].toTensor();
  const at::Tensor& indices = arguments[1].toTensor();
  const DirectAccess* access = DirectAccess::to(embedding);
  const bool by_frequency = arguments[3].toBool();
  if (access == nullptr || !access->has_rows() || by_frequency || !plain.has_all(keys) || !indices.is_cpu() ||
      (indices.scalar_type() != at::kLong && indices.scalar_type() != at::kInt)) {
    return std::nullopt;
  }
  const at::Tensor flat = indices.to(at::kLong).contiguous();
  const std::span rows(flat.const_data_ptr<std::int64_t>(), flat.numel());
  return look_up(embedding, {.keys = rows, .shape = indices.sizes(), .padding_row = arguments[2].toInt()});
}

void intercept_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack,
                          Arguments arguments) {
  // A rank launches a collective between two rounds, so that all launch theirs in one order.
  std::optional<EngineLock> lock;
  if (collectives_are_routed() || has_parameters(arguments)) lock.emplace();
  // The schemas of c10d's operators do not say what they write, so any argument may be written.
  Pins pins;
  for (const c10::IValue& argument : arguments)
    pins.add(argument, [] { return ManagedStorage::Use::kWrite; });
  wait_for_group(op.schema(), arguments);
  pins.begin_writes();
  {
    // The backend's threads inherit this thread's keys, and must not ask for the lock.
    const c10::impl::ExcludeDispatchKeyGuard once(kInterceptorKey);
    op.redispatchBoxed(keys, stack);
  }
  if (pins.empty()) return;
  finish_collective(std::span(*stack).last(op.schema().returns().size()));
  pins.publish_writes();
}

/// Most calls come from inside other operators. If one of PyTorch's own has its parameters pinned and its
/// types agree, its inner calls need nothing. A hook that uses another parameter is still seen, by that
/// tensor's key.
void pass_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack,
             Arguments arguments) {
  const TypeSet types(arguments);
  if (inside_operator || types.mixed() || !kOrdinaryKeys.isSupersetOf(keys) ||
      !op.schema().name().starts_with("aten::")) {
    return redispatch_with_matching_types(op, keys, stack, types);
  }
  inside_operator = true;
  c10::impl::tls_set_dispatch_key_included(kInterceptorKey, false);
  const auto restore = c10::make_scope_exit([] {
    inside_operator = false;
    intercept_this_thread();
  });
  redispatch_with_matching_types(op, keys, stack, types);
}

/// Runs in place of every operator, and then passes the call on to the next dispatch key.
void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Arguments arguments = std::span(*stack).last(schema.arguments().size());
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kInterceptorKey);
  if (schema.name().starts_with("c10d::")) return intercept_collective(op, keys, stack, arguments);
  if (!has_parameters(arguments)) return pass_on(op, keys, stack, arguments);
  if (EngineLock::works_for_holder()) return op.redispatchBoxed(keys, stack);
  const EngineLock lock;
  if (!inside_operator) intercept_this_thread();

  const auto answer = [&](at::Tensor result) {
    stack->resize(stack->size() - arguments.size());
    stack->emplace_back(std::move(result));
  };
  if (schema.name() == "aten::embedding" && schema.overload_name().empty()) {
    if (std::optional<at::Tensor> found = embed_by_rows(keys, arguments)) return answer(std::move(*found));
  }

  if (write_to_masters(op, *stack)) return;

  Pins pins;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    pins.add(arguments[i], [&] { return use_of(op, schema.arguments()[i]); });
  }
  if (pins.empty()) return pass_on(op, keys, stack, arguments);

  if (std::optional<at::Tensor> result = substitute(schema.name(), arguments))
    return answer(std::move(*result));
  // Autocast would keep a cast copy of every weight, and use it after the weight has changed.
  const bool cached =
      keys.has_any(c10::autocast_dispatch_keyset) && at::autocast::is_autocast_cache_enabled();
  if (cached) at::autocast::set_autocast_cache_enabled(false);
  const auto restore = c10::make_scope_exit([cached] {
    if (cached) at::autocast::set_autocast_cache_enabled(true);
  });

  pins.begin_writes();
  pass_on(op, keys, stack, arguments);
  pins.publish_writes();
  // This gives another tensor the parameter's storage, but not its keys.
  if (schema.name() == "aten::set_" && ManagedStorage::of(stack->back().toTensor()) != nullptr) {
    intercept_everywhere(stack->back().toTensor());
  }
}

}  // namespace

void intercept_this_thread() { c10::impl::tls_set_dispatch_key_included(kInterceptorKey, true); }

void intercept_everywhere(const at::Tensor& tensor) {
  c10::DispatchKeySet& keys = tensor.unsafeGetTensorImpl()->*TensorKeys::kMember;
  keys = keys.add(kInterceptorKey);
}

bool is_intercepted_everywhere(const at::Tensor& tensor) { return tensor.key_set().has(kInterceptorKey); }

bool intercepting() { return inside_operator || c10::impl::tls_is_dispatch_key_included(kInterceptorKey); }

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
}

}  // namespace shardrun::zero
