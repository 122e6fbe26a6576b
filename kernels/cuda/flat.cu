#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/sums.cuh"

namespace shardrun::kernels::cuda {
namespace {

template <typename From, typename To>
__global__ void convert_kernel(const From* from, To* to, std::int64_t numel) {
  for_each_flat_pack(numel, [&](std::int64_t i, int count) { store(load(from + i, count), to + i, count); });
}

/// As a grid constant, the table of parts is indexed where it lies, and not copied for each thread.
template <typename Part>
__global__ void accumulate_kernel(const __grid_constant__ Accumulate pass, double* partial_squares) {
  double squares = 0;
  for_each_flat_pack(pass.numel, [&](std::int64_t i, int count) {
    Floats<kPackNumel> sum = pass.onto_content ? load(pass.sum + i, count) : Floats<kPackNumel>{};
    for (int part = 0; part < pass.part_count; ++part) {
      sum += load(static_cast<const Part*>(pass.parts[part]) + i, count);
    }
    if (pass.changes_sum()) store(sum, pass.sum + i, count);
    if (partial_squares != nullptr) {
#pragma unroll
      for (int lane = 0; lane < kPackNumel; ++lane) squares += square(sum.lanes[lane]);
    }
  });
  if (partial_squares != nullptr) store_partial_sum(squares, partial_squares);
}

}  // namespace

void convert(const Convert& pass, Stream stream) {
  with_type(pass.from_type, [&](auto from) {
    using From = decltype(from);
    with_type(pass.to_type, [&](auto to) {
      using To = decltype(to);
      launch(convert_kernel<From, To>, blocks_for(pass.numel), stream, static_cast<const From*>(pass.from),
             static_cast<To*>(pass.to), pass.numel);
    });
  });
}

void accumulate(const Accumulate& pass, double* squares, double* scratch, Stream stream) {
  const std::int64_t blocks = blocks_for(pass.numel);
  with_type(pass.part_type, [&](auto part) {
    launch(accumulate_kernel<decltype(part)>, blocks, stream, pass, squares == nullptr ? nullptr : scratch);
  });
  if (squares != nullptr) add_sum(scratch, blocks, squares, stream);
}

}  // namespace shardrun::kernels::cuda
