#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

namespace shardrun::library {

/// Host memory that goes back to the system when it is freed, unless it is small, or else device memory.
at::Tensor allocate_bytes(std::int64_t count, c10::Device device);

/// This rank's shard of an array of bytes, on the host. The array travels in chunks, of which each rank keeps
/// a slice, so that a collective needs little memory beyond the array. Every rank makes each call.
class ByteShard {
 public:
  explicit ByteShard(std::int64_t total);

  std::int64_t total() const { return total_; }

  /// Takes the values of rank `root`'s `whole`. Another rank may give what it expects them to be, and a chunk
  /// on which all agree is not sent. Returns whether any was.
  bool scatter(const at::Tensor& whole, int root);
  /// Fills `whole`, on the ranks where it is defined.
  void gather(const at::Tensor& whole) const;

 private:
  /// Calls `visit(begin, count, slice)` with each chunk's place in the array, and this rank's slice of it.
  template <typename Visit>
  void for_each_chunk(const Visit& visit) const;

  std::int64_t total_;
  at::Tensor bytes_;
};

}  // namespace shardrun::library
