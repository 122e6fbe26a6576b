#pragma once

#include <memory>
#include <utility>

#include <ATen/ops/empty.h>

#include "runtime/offload/state_array.h"
#include "runtime/ops/flat.h"

namespace shardrun::zero {

/// Shows an array of bf16 in a device's memory as one of fp32. Loads are copies, and a store rounds.
class Bf16Array final : public offload::StateArray {
 public:
  /// How much to load at a time: few launches on a GPU, and on a CPU what stays in the cache.
  static std::int64_t slice_numel(c10::Device device) { return device.is_cpu() ? 1 << 20 : 1 << 24; }

  explicit Bf16Array(std::unique_ptr<offload::StateArray> narrow) : narrow_(std::move(narrow)) {}

  c10::Device device() const override { return narrow_->device(); }
  void prefetch(offload::Range /*range*/) override {}

  at::Tensor blank(offload::Range range) override {
    return at::empty({range.numel}, at::TensorOptions(at::kFloat).device(device()));
  }

  at::Tensor load(offload::Range range) override {
    at::Tensor values = blank(range);
    ops::convert(narrow_->load(range), values);
    return values;
  }

  void store(offload::Range range, const at::Tensor& values) override {
    ops::convert(values, narrow_->load(range));
  }

 private:
  std::unique_ptr<offload::StateArray> narrow_;
};

}  // namespace shardrun::zero
