#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/math/activations.h"
#include "runtime/ops/dropout.h"

// The kernels between a model's matmuls, outside autograd. They work along the last dimension, in
// fp32, on tensors of any rank and one type: fp32, bf16 or fp16. An undefined tensor leaves its step out.

namespace shardrun::ops {

/// dropout(input + bias) + residual.
struct Blend {
  at::Tensor input;
  at::Tensor bias;
  Dropout dropout;
  at::Tensor residual;
};

/// A layer norm, or unless `centred` an RMS norm.
struct Norm {
  at::Tensor weight;
  at::Tensor shift;
  double epsilon = 0;
  bool centred = true;
};

/// What norm_backward() needs of the forward pass.
struct NormRecord {
  Dropout dropout;
  bool biased = false;
  bool shifted = false;
  bool centred = true;
  /// All three are undefined where there was no norm.
  at::Tensor weight;
  at::Tensor sum;
  at::Tensor moments;
};

struct NormForward {
  at::Tensor output;
  NormRecord record;
};

/// Computes the blend and rounds it to its type. If the norm has a weight, it then normalises that.
NormForward norm_forward(const Blend& blend, const Norm& norm);

/// Without dropout, `input` and `residual` are the same tensor.
struct NormGradients {
  at::Tensor input;
  at::Tensor bias;
  at::Tensor residual;
  at::Tensor weight;
  at::Tensor shift;
};

NormGradients norm_backward(const NormRecord& record, const at::Tensor& gradient);

using kernels::Curve;

/// curve(input + bias) x factor.
struct Activation {
  Curve curve = Curve::kGelu;
  at::Tensor input;
  at::Tensor bias;
  at::Tensor factor;
};

at::Tensor activation_forward(const Activation& activation);

struct ActivationGradients {
  at::Tensor input;
  at::Tensor bias;
  at::Tensor factor;
};

ActivationGradients activation_backward(const Activation& activation, const at::Tensor& gradient);

/// Applies a rotary embedding to each head, or with `back` its inverse, which gives the gradient. `angles`
/// holds the cosines and the sines, [2, tokens, pairs]. A head's first `pairs` columns pair with its last.
at::Tensor rotate(const at::Tensor& input, const at::Tensor& angles, bool back);

}  // namespace shardrun::ops
