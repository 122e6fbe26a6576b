#include "runtime/zero/dispatch/managed_storage.h"

#include <ATen/core/Tensor.h>

namespace shardrun::zero {
namespace {

/// A storage is paged if this is its deleter, and then its context is the page: no table, no lock.
void page_marker(void* /*page*/) {}

}  // namespace

Page* Page::behind(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return nullptr;
  c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr) return nullptr;
  const c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
  return data.get_deleter() == &page_marker ? static_cast<Page*>(data.get_context()) : nullptr;
}

c10::DataPtr Page::data_ptr(void* data, c10::Device device) { return {data, this, &page_marker, device}; }

Shortcuts* Shortcuts::to(const at::Tensor& parameter) {
  Page* page = Page::behind(parameter);
  return page == nullptr ? nullptr : page->shortcuts(parameter);
}

}  // namespace shardrun::zero
