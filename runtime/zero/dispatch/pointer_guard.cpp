#include "runtime/zero/dispatch/pointer_guard.h"

#include <ATen/ops/empty.h>

namespace shardrun::zero {
namespace {

// LibTorch can turn this check on but has no call that turns it off. An explicit instantiation may name a
// private member, and fails to compile if that is ever renamed.
bool& access_check(c10::StorageImpl& storage);

template <auto kMember>
struct AccessCheck {
  friend bool& access_check(c10::StorageImpl& storage) { return storage.*kMember; }
};

template struct AccessCheck<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

void set_access_message(const c10::Storage& storage, const std::string& message) {
  storage.unsafeGetStorageImpl()->get_extra_meta().custom_data_ptr_error_msg_ = message;
}

void forbid_access(const c10::Storage& storage, bool on) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  access_check(impl) = on;
  // Setting the pointer brings the summary of the checks up to date.
  c10::DataPtr data = std::move(impl._mutable_data_ptr_no_checks());
  impl.set_data_ptr_noswap(std::move(data));
}

at::Tensor placeholder(at::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device) {
  at::Tensor tensor = at::empty({0}, at::TensorOptions(dtype).device(device));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  set_access_message(tensor.storage(), "this parameter has no values until an engine has it");
  forbid_access(tensor.storage(), tensor.numel() > 0);
  return tensor;
}

}  // namespace shardrun::zero
