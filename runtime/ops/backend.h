#pragma once

#include "kernels/passes.h"

namespace shardrun::ops {

/// Runs whole passes on one kind of device: on a CPU over LibTorch's threads, and on a GPU on the current
/// device's current stream. Every pointer is to that device's memory, and every sum has a fixed order.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual void convert(const kernels::Convert& pass) const = 0;
  /// Adds the result's sum of squares to `squares`, unless that is null.
  virtual void accumulate(const kernels::Accumulate& pass, double* squares) const = 0;
  virtual void update(const kernels::Update& pass) const = 0;
  /// Adds the master's sum of squares to sums[0], and the direction's to sums[1].
  virtual void add_lamb_norms(const kernels::Update& pass, double* sums) const = 0;
  virtual void cross_entropy_forward(const kernels::CrossEntropy& pass, float* loss) const = 0;
  virtual void cross_entropy_backward(const kernels::CrossEntropy& pass, const float* upstream) const = 0;
};

const Backend& cpu_backend();
/// Throws InputError in the CPU flavour.
const Backend& cuda_backend();

}  // namespace shardrun::ops
