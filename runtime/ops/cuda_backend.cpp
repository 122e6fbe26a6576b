#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/cuda/kernels.h"
#include "runtime/ops/backend.h"

namespace shardrun::ops {
namespace {

namespace cuda = kernels::cuda;

/// Calls enqueue(scratch, stream). The scratch may be freed at once, because the caching allocator hands
/// it only to later work on the same stream.
template <typename Enqueue>
void run(std::int64_t scratch_numel, Enqueue enqueue) {
  c10::DataPtr scratch;
  if (scratch_numel > 0)
    scratch = c10::cuda::CUDACachingAllocator::get()->allocate(scratch_numel * sizeof(double));
  enqueue(static_cast<double*>(scratch.get()), c10::cuda::getCurrentCUDAStream().stream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

class CudaBackend final : public Backend {
 public:
  void convert(const kernels::Convert& pass) const override {
    run(0, [&](double*, cuda::Stream stream) { cuda::convert(pass, stream); });
  }

  void accumulate(const kernels::Accumulate& pass, double* squares) const override {
    run(squares == nullptr ? 0 : cuda::kMaxBlocks,
        [&](double* scratch, cuda::Stream stream) { cuda::accumulate(pass, squares, scratch, stream); });
  }

  void update(const kernels::Update& pass) const override {
    run(0, [&](double*, cuda::Stream stream) { cuda::update(pass, stream); });
  }

  void add_lamb_norms(const kernels::Update& pass, double* sums) const override {
    run(2 * cuda::kMaxBlocks,
        [&](double* scratch, cuda::Stream stream) { cuda::add_lamb_norms(pass, sums, scratch, stream); });
  }

  void cross_entropy_forward(const kernels::CrossEntropy& pass, float* loss) const override {
    run(pass.rows, [&](double* scratch, cuda::Stream stream) {
      cuda::cross_entropy_forward(pass, loss, scratch, stream);
    });
  }

  void cross_entropy_backward(const kernels::CrossEntropy& pass, const float* upstream) const override {
    run(0, [&](double*, cuda::Stream stream) { cuda::cross_entropy_backward(pass, upstream, stream); });
  }

  void norm_forward(const kernels::NormForward& pass) const override {
    run(0, [&](double*, cuda::Stream stream) { cuda::norm_forward(pass, stream); });
  }

  void norm_backward(const kernels::NormBackward& pass) const override {
    static_assert(sizeof(kernels::Drift) == sizeof(double));
    run(pass.weight == nullptr ? 0 : pass.tokens.rows, [&](void* scratch, cuda::Stream stream) {
      cuda::norm_backward(pass, static_cast<kernels::Drift*>(scratch), stream);
    });
  }

  void activation_forward(const kernels::Activation& pass, void* output) const override {
    run(0, [&](double*, cuda::Stream stream) { cuda::activation_forward(pass, output, stream); });
  }

  void activation_backward(const kernels::Activation& pass,
                           const kernels::ActivationGradients& gradients) const override {
    run(0, [&](double*, cuda::Stream stream) { cuda::activation_backward(pass, gradients, stream); });
  }

  void rotate(const kernels::Rotate& pass) const override {
    run(0, [&](double*, cuda::Stream stream) { cuda::rotate(pass, stream); });
  }

  void add_bands(const kernels::AddBands& pass) const override {
    run(0, [&](double*, cuda::Stream stream) { cuda::add_bands(pass, stream); });
  }
};

}  // namespace

const Backend& cuda_backend() {
  static const CudaBackend backend;
  return backend;
}

}  // namespace shardrun::ops
