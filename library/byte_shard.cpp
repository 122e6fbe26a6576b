#include "library/byte_shard.h"

#include <algorithm>
#include <array>
#include <string_view>

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include "library/process.h"
#include "runtime/memory/cpu_allocator.h"

namespace shardrun::library {
namespace {

constexpr std::int64_t kChunkBytes = 2 << 20;
constexpr std::int64_t kLeastMappedBytes = 64 << 10;

/// Each rank's part of so many bytes. It is even, because scatter() sends pairs.
std::int64_t slice_bytes(std::int64_t bytes) {
  const std::int64_t pairs = std::int64_t{2} * join().size;
  return (bytes + pairs - 1) / pairs * 2;
}

std::int64_t hash_bytes(const at::Tensor& host) {
  const std::string_view bytes(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
  return static_cast<std::int64_t>(std::hash<std::string_view>()(bytes) >> 1 | 1);
}

}  // namespace

at::Tensor allocate_bytes(std::int64_t count, c10::Device device) {
  if (!device.is_cpu() || count < kLeastMappedBytes)
    return at::empty({count}, at::TensorOptions(at::kByte).device(device));
  return at::detail::empty_generic({count}, &memory::zeroed_allocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), at::kByte, std::nullopt);
}

ByteShard::ByteShard(std::int64_t total)
    : total_(total), bytes_(allocate_bytes(slice_bytes(total), c10::kCPU)) {}

template <typename Visit>
void ByteShard::for_each_chunk(const Visit& visit) const {
  const std::int64_t ranks = join().size;
  const std::int64_t most = slice_bytes(kChunkBytes) * ranks;
  for (std::int64_t begin = 0; begin < total_; begin += most) {
    const std::int64_t count = std::min(most, total_ - begin);
    visit(begin, count, bytes_.narrow(0, begin / ranks, slice_bytes(count)));
  }
}

bool ByteShard::scatter(const at::Tensor& whole, int root) {
  comm::Collectives& collectives = *process().collectives;
  const World& world = join();
  bool sent = false;
  for_each_chunk([&](std::int64_t begin, std::int64_t count, const at::Tensor& slice) {
    const at::Tensor chunk = at::empty({slice.numel() * world.size}, at::kByte);
    std::int64_t hash = 0;
    if (whole.defined()) {
      chunk.narrow(0, 0, count).copy_(whole.narrow(0, begin, count));
      hash = hash_bytes(chunk.narrow(0, 0, count));
    }
    std::array bounds{hash, -hash};
    collectives.all_reduce(std::span(bounds), comm::Reduction::kMax);
    if (bounds[0] == -bounds[1]) {
      slice.copy_(chunk.narrow(0, world.rank * slice.numel(), slice.numel()));
      return;
    }
    // Collectives has no scatter. A sum in fp32 to which only the root adds keeps 16-bit integers exact.
    const at::TensorOptions floats = at::TensorOptions(at::kFloat).device(world.device);
    const at::Tensor full = world.rank == root ? chunk.view(at::kShort).to(floats) : at::empty({0}, floats);
    const at::Tensor own = at::empty({slice.numel() / 2}, floats);
    collectives.reduce_scatter(full, own, ops::Onto::kZeros, {})->wait();
    slice.view(at::kShort).copy_(own);
    sent = true;
  });
  return sent;
}

void ByteShard::gather(const at::Tensor& whole) const {
  const World& world = join();
  for_each_chunk([&](std::int64_t begin, std::int64_t count, const at::Tensor& slice) {
    const at::Tensor own = slice.to(world.device);
    const at::Tensor chunk = own.new_empty({own.numel() * world.size});
    process().collectives->all_gather(own, chunk)->wait();
    if (whole.defined()) whole.narrow(0, begin, count).copy_(chunk.narrow(0, 0, count));
  });
}

}  // namespace shardrun::library
