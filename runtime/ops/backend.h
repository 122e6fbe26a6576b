#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/passes.h"
#include "kernels/token_passes.h"

namespace shardrun::ops {

/// Runs kernels on one kind of device: on a CPU over LibTorch's threads, and on a GPU on the current stream.
/// A pass is the arguments of one kernel call. Its pointers are to that device's memory, and every sum has a
/// fixed order.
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

  virtual void norm_forward(const kernels::NormForward& pass) const = 0;
  virtual void norm_backward(const kernels::NormBackward& pass) const = 0;
  virtual void activation_forward(const kernels::Activation& pass, void* output) const = 0;
  virtual void activation_backward(const kernels::Activation& pass,
                                   const kernels::ActivationGradients& gradients) const = 0;
  virtual void rotate(const kernels::Rotate& pass) const = 0;
  virtual void add_bands(const kernels::AddBands& pass) const = 0;
};

/// Both throw InputError if SHARDRUN_CPU_ISA names what this processor does not run.
const kernels::cpu::Kernels& cpu_kernels();
const Backend& cpu_backend();
/// Throws InputError if there is no CUDA module.
const Backend& cuda_backend();

}  // namespace shardrun::ops
