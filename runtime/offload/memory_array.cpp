#include <ATen/EmptyTensor.h>
#include <ATen/ops/zeros.h>

#include "runtime/memory/cpu_allocator.h"
#include "runtime/offload/bounds.h"
#include "runtime/offload/pinning.h"
#include "runtime/offload/state_array.h"

namespace shardrun::offload {
namespace {

at::Tensor zeros(std::int64_t numel, at::ScalarType dtype, c10::Device device) {
  if (!device.is_cpu()) return at::zeros({numel}, at::TensorOptions(dtype).device(device));
  return at::detail::empty_generic({numel}, &memory::zeroed_allocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, std::nullopt);
}

class MemoryArray final : public StateArray {
 public:
  MemoryArray(at::Tensor values, Pinner* pinner) : values_(std::move(values)) {
    if (pinner != nullptr && values_.is_cpu() && values_.numel() > 0) {
      pin_ = pinner->pin(values_.data_ptr(), values_.nbytes());
    }
  }

  c10::Device device() const override { return values_.device(); }
  void prefetch(Range range) override { check_range(range, values_.numel()); }

  at::Tensor load(Range range) override {
    check_range(range, values_.numel());
    return values_.narrow(0, range.begin, range.numel);
  }

  void store(Range range, const at::Tensor& values) override {
    check_range(range, values_.numel());
    check_values(values, range, values_.scalar_type(), device());
    if (values.is_alias_of(values_) && values.storage_offset() == range.begin) return;
    load(range).copy_(values);
  }

 private:
  at::Tensor values_;
  std::shared_ptr<void> pin_;
};

}  // namespace

std::unique_ptr<StateArray> in_memory(std::int64_t numel, at::ScalarType dtype, c10::Device device,
                                      Pinner* pinner) {
  return std::make_unique<MemoryArray>(zeros(numel, dtype, device), pinner);
}

}  // namespace shardrun::offload
