#pragma once

#include <cstdint>

#include "kernels/passes.h"
#include "kernels/token_passes.h"

struct CUstream_st;

/// Each call enqueues a whole pass on a stream of the current device, and leaves any failure to launch for
/// cudaGetLastError. `scratch` is device memory that must last until the pass has run. Sums have a fixed
/// order, so a rerun gives the same bits.
namespace shardrun::kernels::cuda {

using Stream = CUstream_st*;

/// The most blocks in a flat pass, and so the most partial sums.
inline constexpr std::int64_t kMaxBlocks = 8192;

void convert(const Convert& pass, Stream stream);

/// Unless `squares` is null, adds the result's sum of squares to it, through kMaxBlocks of `scratch`.
void accumulate(const Accumulate& pass, double* squares, double* scratch, Stream stream);

void update(const Update& pass, Stream stream);

/// Adds the two LambNorms to sums[0] and sums[1], through 2 x kMaxBlocks of `scratch`.
void add_lamb_norms(const Update& pass, double* sums, double* scratch, Stream stream);

void update_quantised(const Update& pass, const QuantisedMoments& moments, Stream stream);

/// The halves of Muon's step. The first uses the gradient and one moment, and the second only the weights.
void muon_direction(const Update& pass, Bf16* direction, Stream stream);
void muon_update(const Update& pass, const Bf16* orthogonalised, Stream stream);

/// `scratch` has an element for each row. A label outside the classes fails an assertion on the device.
void cross_entropy_forward(const CrossEntropy& pass, float* loss, double* scratch, Stream stream);

void cross_entropy_backward(const CrossEntropy& pass, const float* upstream, Stream stream);

void norm_forward(const NormForward& pass, Stream stream);

/// With a norm, `scratch` has an element for each row.
void norm_backward(const NormBackward& pass, Drift* scratch, Stream stream);

void activation_forward(const Activation& pass, void* output, Stream stream);

void activation_backward(const Activation& pass, const ActivationGradients& gradients, Stream stream);

void rotate(const Rotate& pass, Stream stream);

void add_bands(const AddBands& pass, Stream stream);

}  // namespace shardrun::kernels::cuda
