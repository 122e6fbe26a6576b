#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include <ATen/core/Tensor.h>

#include "runtime/comm/group_options.h"
#include "runtime/comm/runner.h"
#include "runtime/comm/transport.h"

namespace shardrun::comm {

/// `rounds` carries the all-reduces on the host. For tensor collectives, `transport` moves the bytes and
/// `runner` decides on which thread or stream. connect() chooses all three for the device and the hosts.
struct GroupParts {
  /// Null in a world of one.
  std::unique_ptr<Link> rounds;
  std::unique_ptr<Transport> transport;
  std::unique_ptr<Runner> runner;
};

/// kOr is bitwise, and for integers alone.
enum class Reduction { kSum, kMin, kMax, kOr };

/// The collectives of one process group. Every rank makes the same calls in the same order, from one thread
/// at a time. Tensors are flat, contiguous and on the group's device. A tensor collective starts after the
/// work already on the current stream, and takes effect in the order of the calls. Losing a peer throws
/// PeerError.
class Collectives {
 public:
  /// The group checks and numbers each call, and passes it on to the parts. Programs call connect().
  Collectives(const GroupOptions& options, Activity& activity, GroupParts parts);
  /// Aborts the transport first, so that the runner stops without waiting for a peer.
  ~Collectives() { parts_.transport->abort(); }

  int rank() const { return rank_; }
  int world_size() const { return world_size_; }

  /// Slice r of `full` becomes rank r's `shard`. The shard has `full`'s type or is fp32 and rounded on
  /// the way. It may be this rank's own slice of `full`.
  [[nodiscard]] std::unique_ptr<Work> all_gather(const at::Tensor& shard, const at::Tensor& full);

  /// Adds up, in fp32, this rank's slice of every rank's `full` onto `shard` (fp32), and adds the
  /// result's sum of squares to `squares`, as ops::accumulate does. `full` has the same type on all
  /// ranks; it may be shorter than world_size x shard, or empty, and the rest counts as zeros. With
  /// kZeros, `shard` may be this rank's own slice of `full`.
  [[nodiscard]] std::unique_ptr<Work> reduce_scatter(const at::Tensor& full, const at::Tensor& shard,
                                                     ops::Onto onto, const at::Tensor& squares);

  /// Sends each rank a message of its own length. `longest` is at least that of any message between any two
  /// ranks, and the same on all.
  [[nodiscard]] std::unique_ptr<Work> all_to_all(const Exchange& exchange, std::int64_t longest);

  /// On host memory, in place. Blocks for the other ranks, but not for the device or for tensor
  /// collectives under way. Every rank gets the same bits.
  void all_reduce(std::span<double> values, Reduction reduction);
  void all_reduce(std::span<std::int64_t> values, Reduction reduction);

  /// Returns an event that passes when the GPU has finished the tensor collectives started so far.
  StreamEvent latest() const { return parts_.runner->latest(); }
  /// Blocks until every rank has finished its tensor collectives, so that any of them may exit.
  void drain();
  /// Gives up NCCL's communicator, after drain(). No tensor collective may follow.
  void close() { parts_.transport->close(); }

 private:
  void check_layout(const at::Tensor& tensor) const;
  Call next_call(Call::Kind kind, at::ScalarType dtype, std::int64_t numel);
  template <typename T>
  void reduce_on_host(std::span<T> values, Reduction reduction);

  int rank_;
  int world_size_;
  c10::Device device_;
  Activity& activity_;
  Call last_call_;
  GroupParts parts_;
};

}  // namespace shardrun::comm
