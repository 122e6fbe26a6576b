#include "runtime/zero/dispatch/derived_weights.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/zero/dispatch/arguments.h"
#include "runtime/zero/dispatch/managed_storage.h"

namespace shardrun::zero {
namespace {

class DerivedStorages {
 public:
  std::optional<c10::ScalarType> find(const at::Tensor& tensor) {
    if (empty_.load(std::memory_order_relaxed) || !tensor.has_storage()) return std::nullopt;
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
    return found == entries_.end() ? std::nullopt : std::optional(found->second.type);
  }

  void add(const at::Tensor& tensor, c10::ScalarType type) {
    const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
    const std::scoped_lock lock(mutex_);
    if (entries_.size() >= sweep_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.storage.expired(); });
      sweep_at_ = 2 * entries_.size() + 16;
    }
    entries_.try_emplace(storage.unsafeGetStorageImpl(), Entry{storage.getWeakStorageImpl(), type});
    empty_ = false;
  }

 private:
  struct Entry {
    /// It lets the values go, but keeps a new storage from getting the same address.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    c10::ScalarType type;
  };

  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Entry> entries_;
  std::size_t sweep_at_ = 0;
  std::atomic<bool> empty_ = true;
};

/// It is never destroyed, since operators may run while the process exits.
DerivedStorages& derived_storages() {
  static auto* const storages = new DerivedStorages;
  return *storages;
}

/// False for a layer, which makes activations whatever it is given, and for factories and plain copies.
bool can_derive(const c10::FunctionSchema& schema) {
  const std::string_view name = schema.name();
  return !schema.is_mutable() && schema.arguments().front().name() != "input" && !name.ends_with("_like") &&
         !name.starts_with("aten::new_") && name != "aten::clone" && name != "aten::to" &&
         name != "aten::_to_copy";
}

bool has_fixed_shape(const at::Tensor& tensor) {
  return !tensor.is_nested() && !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

}  // namespace

std::optional<c10::ScalarType> weight_type(const at::Tensor& tensor) {
  if (!tensor.is_floating_point()) return std::nullopt;
  if (ManagedStorage::of(tensor) != nullptr) return tensor.scalar_type();
  return derived_storages().find(tensor);
}

void inherit_weight_type(const at::Tensor& original, const at::Tensor& stand_in) {
  const std::optional<c10::ScalarType> type = weight_type(original);
  if (type && stand_in.has_storage() && ManagedStorage::of(stand_in) == nullptr) {
    derived_storages().add(stand_in, *type);
  }
}

Derivation::Derivation(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  const at::Tensor* weight = nullptr;
  c10::ScalarType type{};
  c10::SmallVector<const at::Tensor*, 4> others;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    const std::optional<c10::ScalarType> found = weight_type(tensor);
    if (found && c10::elementSize(*found) == 2) {
      if (weight == nullptr || tensor.dim() > weight->dim()) weight = &tensor;
      type = *found;
    } else if (tensor.dim() > 0) {
      others.push_back(&tensor);
    }
    promoted_ = promoted_ || tensor.scalar_type() == at::kFloat;
  });
  if (weight == nullptr) return;
  const auto fits = [&](const at::Tensor* other) {
    return weight->dim() >= 2 && op.hasTag(at::Tag::pointwise) && has_fixed_shape(*weight) &&
           has_fixed_shape(*other) && at::is_expandable_to(other->sizes(), weight->sizes());
  };
  if (std::ranges::all_of(others, fits) && can_derive(op.schema())) type_ = type;
}

void Derivation::remember(std::span<const c10::IValue> results) const {
  if (!type_) return;
  for_each_tensor(results, [&](const at::Tensor& result) {
    const bool typed = result.scalar_type() == *type_ || (promoted_ && result.scalar_type() == at::kFloat);
    if (typed && result.dim() >= 2 && result.has_storage() && ManagedStorage::of(result) == nullptr) {
      derived_storages().add(result, *type_);
    }
  });
}

}  // namespace shardrun::zero
