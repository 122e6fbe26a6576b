#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/cuda/module.h"

namespace shardrun::ops {

/// Runs kernels on one kind of device: on a CPU over LibTorch's threads, and on a GPU on the current stream.
/// A pass is the arguments of one kernel call. Its pointers are to that device's memory, and every sum has a
/// fixed order.
class Backend {
 public:
  explicit Backend(const kernels::cpu::Kernels& cpu) : cpu_(&cpu) {}
  explicit Backend(const kernels::cuda::Module& gpu) : gpu_(&gpu) {}

  void convert(const kernels::Convert& pass) const;
  /// Adds the result's sum of squares to `squares`, unless that is null.
  void accumulate(const kernels::Accumulate& pass, double* squares) const;
  void update(const kernels::Update& pass) const;
  /// Adds the master's sum of squares to sums[0], and the direction's to sums[1].
  void add_lamb_norms(const kernels::Update& pass, double* sums) const;
  void update_quantised(const kernels::Update& pass, const kernels::QuantisedMoments& moments) const;
  void muon_direction(const kernels::Update& pass, kernels::Bf16* direction) const;
  void muon_update(const kernels::Update& pass, const kernels::Bf16* orthogonalised) const;
  void cross_entropy_forward(const kernels::CrossEntropy& pass, float* loss) const;
  void cross_entropy_backward(const kernels::CrossEntropy& pass, const float* upstream) const;

  void norm_forward(const kernels::NormForward& pass) const;
  void norm_backward(const kernels::NormBackward& pass) const;
  void activation_forward(const kernels::Activation& pass, void* output) const;
  void activation_backward(const kernels::Activation& pass,
                           const kernels::ActivationGradients& gradients) const;
  void rotate(const kernels::Rotate& pass) const;
  void add_bands(const kernels::AddBands& pass) const;

 private:
  /// One of the two is null.
  const kernels::cpu::Kernels* cpu_ = nullptr;
  const kernels::cuda::Module* gpu_ = nullptr;
};

/// Throws InputError if SHARDRUN_CPU_ISA names what this processor does not run.
const kernels::cpu::Kernels& cpu_kernels();

}  // namespace shardrun::ops
