#pragma once

#include <cstdint>
#include <vector>

#include "runtime/comm/group_options.h"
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

/// Builds a Transport on the plain collectives of a library such as NCCL, which a subclass supplies. It keeps
/// two buffers of `staging_bytes` on the group's device, so all calls must be made on one stream.
class BackendTransport : public Transport {
 public:
  BackendTransport(const GroupOptions& options, Summing summing, std::int64_t staging_bytes);

  void all_gather(const Call& call, const at::Tensor& shard, const at::Tensor& full) final;
  void reduce_scatter(const Call& call, const Summation& sum) final;
  void all_to_all(const Call& call, const Exchange& exchange) final;

 protected:
  const int rank_;
  const int world_size_;
  const c10::Device device_;

 private:
  /// `own` is this rank's slice of `whole`. All three work on flat tensors and the current stream.
  virtual void plain_all_gather(const at::Tensor& own, const at::Tensor& whole) = 0;
  virtual void plain_all_to_all(const Exchange& exchange) = 0;
  /// `to` becomes the sum of this rank's slice of every rank's `from`. Both are fp32.
  virtual void plain_reduce_scatter(const at::Tensor& from, const at::Tensor& to) = 0;

  at::Tensor staging(at::Tensor& buffer, std::int64_t numel, at::ScalarType dtype) const;
  at::Tensor pack(const at::Tensor& full, const Call& call, std::int64_t begin, std::int64_t numel,
                  at::ScalarType dtype);
  std::vector<at::Tensor> exchange(const at::Tensor& packed);

  Summing summing_;
  std::int64_t staging_bytes_;
  at::Tensor outgoing_;
  at::Tensor incoming_;
};

}  // namespace shardrun::comm
