#include "runtime/ops/backend.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

#include <c10/core/Allocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/base/error.h"
#include "runtime/ops/gpu.h"
#include "runtime/ops/threads.h"

namespace shardrun::ops {
namespace {

using kernels::cpu::Range;

constexpr std::int64_t kBlockNumel = 32768;

/// Cuts a CPU's pass into pieces that do not depend on the number of threads, so that sums do not either.
class Blocks {
 public:
  explicit Blocks(std::int64_t length, std::int64_t block_length = kBlockNumel)
      : length_(length), block_length_(block_length) {}

  static Blocks of_rows(const kernels::CrossEntropy& pass) {
    return Blocks(pass.rows, 1 + kBlockNumel / (pass.classes + 1));
  }

  static Blocks of_rows(const kernels::Tokens& tokens) {
    return Blocks(tokens.rows, 1 + kBlockNumel / (tokens.width + 1));
  }

  /// See Note [Sums by band].
  static Blocks of_bands(const kernels::Tokens& tokens) { return Blocks(tokens.rows, tokens.band_rows()); }

  template <typename Run>
  void for_each(Run run) const {
    parallel_for(0, count(), 1, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t block = first; block < last; ++block) {
        run(Range{block * block_length_, std::min(length_, (block + 1) * block_length_)});
      }
    });
  }

  /// Each block's result, in order.
  template <typename Run>
  auto map(Run run) const {
    std::vector<decltype(run(Range{}))> results(count());
    for_each([&](Range range) { results[range.begin / block_length_] = run(range); });
    return results;
  }

  template <typename Run>
  double sum(Run run) const {
    const std::vector<double> terms = map(run);
    return std::accumulate(terms.begin(), terms.end(), 0.0);
  }

 private:
  std::int64_t count() const { return (length_ + block_length_ - 1) / block_length_; }

  std::int64_t length_;
  std::int64_t block_length_;
};

void check_labels(const kernels::CrossEntropy& pass) {
  for (std::int64_t row = 0; row < pass.rows; ++row) {
    const std::int64_t label = pass.labels[row];
    if (label != pass.ignored_label && (label < 0 || label >= pass.classes)) {
      throw InputError(
          "the label in row {} is {}, but the model has {} classes; use 0 to {}, or {} to ignore it", row,
          label, pass.classes, pass.classes - 1, pass.ignored_label);
    }
  }
}

/// A GPU's scratch memory may be freed as soon as its pass is enqueued, because the caching allocator hands
/// it only to later work on the same stream.
template <typename T>
class DeviceScratch {
 public:
  explicit DeviceScratch(std::int64_t numel) {
    if (numel > 0) memory_ = c10::GetAllocator(c10::kCUDA)->allocate(numel * sizeof(T));
  }

  T* get() const { return static_cast<T*>(memory_.get()); }

 private:
  c10::DataPtr memory_;
};

template <typename Pass, typename... Arguments>
void enqueue(Pass pass, const Arguments&... arguments) {
  const c10::Device device = c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
  const kernels::cuda::Queue queue{.device = device.index(),
                                   .stream = static_cast<kernels::cuda::Stream>(native_stream(device))};
  check_status(pass(queue, arguments...), device);
}

}  // namespace

const kernels::cpu::Kernels& cpu_kernels() {
  try {
    return kernels::cpu::kernels();
  } catch (const std::invalid_argument& error) {
    throw InputError("{}", error.what());
  }
}

void Backend::convert(const kernels::Convert& pass) const {
  if (gpu_) return enqueue(gpu_->convert, pass);
  Blocks(pass.numel).for_each([&](Range range) { cpu_->convert(pass, range); });
}

void Backend::accumulate(const kernels::Accumulate& pass, double* squares) const {
  if (gpu_) {
    const DeviceScratch<double> scratch(squares == nullptr ? 0 : kernels::cuda::kMaxBlocks);
    return enqueue(gpu_->accumulate, pass, squares, scratch.get());
  }
  const auto run = [&](Range range) { return cpu_->accumulate(pass, range, squares != nullptr); };
  if (squares == nullptr) return Blocks(pass.numel).for_each(run);
  *squares += Blocks(pass.numel).sum(run);
}

void Backend::update(const kernels::Update& pass) const {
  if (gpu_) return enqueue(gpu_->update, pass);
  Blocks(pass.numel).for_each([&](Range range) { cpu_->update(pass, range); });
}

void Backend::add_lamb_norms(const kernels::Update& pass, double* sums) const {
  if (gpu_) {
    const DeviceScratch<double> scratch(2 * kernels::cuda::kMaxBlocks);
    return enqueue(gpu_->add_lamb_norms, pass, sums, scratch.get());
  }
  const auto run = [&](Range range) { return cpu_->lamb_norms(pass, range); };
  for (const kernels::LambNorms& norms : Blocks(pass.numel).map(run)) {
    sums[0] += norms.master;
    sums[1] += norms.direction;
  }
}

void Backend::update_quantised(const kernels::Update& pass, const kernels::QuantisedMoments& moments) const {
  static_assert(kBlockNumel % kernels::QuantisedBlock::kNumel == 0);
  if (gpu_) return enqueue(gpu_->update_quantised, pass, moments);
  Blocks(pass.numel).for_each([&](Range range) { cpu_->update_quantised(pass, moments, range); });
}

void Backend::muon_direction(const kernels::Update& pass, kernels::Bf16* direction) const {
  if (gpu_) return enqueue(gpu_->muon_direction, pass, direction);
  Blocks(pass.numel).for_each([&](Range range) { cpu_->muon_direction(pass, direction, range); });
}

void Backend::muon_update(const kernels::Update& pass, const kernels::Bf16* orthogonalised) const {
  if (gpu_) return enqueue(gpu_->muon_update, pass, orthogonalised);
  Blocks(pass.numel).for_each([&](Range range) { cpu_->muon_update(pass, orthogonalised, range); });
}

void Backend::cross_entropy_forward(const kernels::CrossEntropy& pass, float* loss) const {
  if (gpu_) return enqueue(gpu_->cross_entropy_forward, pass, loss, DeviceScratch<double>(pass.rows).get());
  check_labels(pass);
  const auto run = [&](Range rows) { return cpu_->cross_entropy_forward(pass, rows); };
  *loss = static_cast<float>(Blocks::of_rows(pass).sum(run));
}

void Backend::cross_entropy_backward(const kernels::CrossEntropy& pass, const float* upstream) const {
  if (gpu_) return enqueue(gpu_->cross_entropy_backward, pass, upstream);
  check_labels(pass);
  Blocks::of_rows(pass).for_each([&](Range rows) { cpu_->cross_entropy_backward(pass, rows, *upstream); });
}

void Backend::norm_forward(const kernels::NormForward& pass) const {
  if (gpu_) return enqueue(gpu_->norm_forward, pass);
  Blocks::of_rows(pass.tokens).for_each([&](Range rows) { cpu_->norm_forward(pass, rows); });
}

void Backend::norm_backward(const kernels::NormBackward& pass) const {
  if (gpu_) {
    const DeviceScratch<kernels::Drift> scratch(pass.weight == nullptr ? 0 : pass.tokens.rows);
    return enqueue(gpu_->norm_backward, pass, scratch.get());
  }
  Blocks::of_bands(pass.tokens).for_each([&](Range band) { cpu_->norm_backward(pass, band); });
}

void Backend::activation_forward(const kernels::Activation& pass, void* output) const {
  if (gpu_) return enqueue(gpu_->activation_forward, pass, output);
  Blocks::of_rows(pass.tokens).for_each([&](Range rows) { cpu_->activation_forward(pass, output, rows); });
}

void Backend::activation_backward(const kernels::Activation& pass,
                                  const kernels::ActivationGradients& gradients) const {
  if (gpu_) return enqueue(gpu_->activation_backward, pass, gradients);
  Blocks::of_bands(pass.tokens).for_each([&](Range band) {
    cpu_->activation_backward(pass, gradients, band);
  });
}

void Backend::rotate(const kernels::Rotate& pass) const {
  if (gpu_) return enqueue(gpu_->rotate, pass);
  Blocks::of_rows(pass.tokens).for_each([&](Range rows) { cpu_->rotate(pass, rows); });
}

void Backend::add_bands(const kernels::AddBands& pass) const {
  constexpr std::int64_t kBlockColumns = 512;
  if (gpu_) return enqueue(gpu_->add_bands, pass);
  Blocks(pass.tokens.width, kBlockColumns).for_each([&](Range columns) { cpu_->add_bands(pass, columns); });
}

}  // namespace shardrun::ops
