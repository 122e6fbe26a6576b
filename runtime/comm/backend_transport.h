#pragma once

#include <cstdint>
#include <memory>

#include "runtime/comm/transport.h"

namespace shardrun::comm {

/// How gradients are summed. Both ways add in fp32.
enum class Summing {
  /// Each slice goes to its owner in its own type, and is added there in rank order. Moves the fewest
  /// bytes where all ranks reach each other directly.
  kAllToAll,
  /// The backend's reduce-scatter, on values widened to fp32. It crosses a slow link between hosts once,
  /// and not once for each pair of ranks. The order of addition is the backend's.
  kWidened,
};

/// The plain collectives of a library such as NCCL, on flat tensors and the current stream.
class Backend {
 public:
  Backend(int rank, int world_size) : rank_(rank), world_size_(world_size) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  int rank() const { return rank_; }
  int world_size() const { return world_size_; }

  /// `own` is this rank's slice of `whole`.
  virtual void all_gather(const at::Tensor& own, const at::Tensor& whole) = 0;
  /// Slice r of `to` becomes this rank's slice of rank r's `from`.
  virtual void all_to_all(const at::Tensor& from, const at::Tensor& to) = 0;
  /// `to` becomes the sum of this rank's slice of every rank's `from`. Both are fp32.
  virtual void reduce_scatter(const at::Tensor& from, const at::Tensor& to) = 0;
  /// See Transport::check() and Transport::close().
  virtual void check() {}
  virtual void close() {}

 private:
  int rank_;
  int world_size_;
};

/// Builds a Transport on a Backend. It keeps two buffers of `staging_bytes` on `device`, so all calls must be
/// made on one stream.
std::unique_ptr<Transport> backend_transport(std::unique_ptr<Backend> backend, c10::Device device,
                                             Summing summing, std::int64_t staging_bytes);

}  // namespace shardrun::comm
