#include "runtime/zero/dispatch/managed_storage.h"

#include <ATen/core/Tensor.h>

namespace shardrun::zero {
namespace {

/// A storage is managed if this is its deleter, and then its context is the ManagedStorage.
void managed_marker(void* /*managed*/) {}

}  // namespace

ManagedStorage* ManagedStorage::of(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return nullptr;
  c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr) return nullptr;
  const c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
  return data.get_deleter() == &managed_marker ? static_cast<ManagedStorage*>(data.get_context()) : nullptr;
}

at::Tensor ManagedStorage::read_master() { return {}; }

c10::DataPtr ManagedStorage::data_ptr(void* data, c10::Device device) {
  return {data, this, &managed_marker, device};
}

DirectAccess* DirectAccess::to(const at::Tensor& parameter) {
  ManagedStorage* managed = ManagedStorage::of(parameter);
  return managed == nullptr ? nullptr : managed->direct_access(parameter);
}

}  // namespace shardrun::zero
