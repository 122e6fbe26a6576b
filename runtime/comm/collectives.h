#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include <ATen/core/Tensor.h>

#include "runtime/comm/stream_event.h"
#include "runtime/ops/flat.h"

namespace shardrun::comm {

/// A collective under way. It keeps its tensors alive.
class Work {
 public:
  virtual ~Work() = default;
  /// Orders what follows after the collective: blocks on a CPU, and on a GPU makes the current stream
  /// wait. From then on the tensors may be used there, reused or freed. Other streams may call it too.
  void wait(WaitSite site = WaitSite::current()) { wait_at(site); }

 private:
  virtual void wait_at(WaitSite site) = 0;
};

/// kOr is bitwise, and for integers alone.
enum class Reduction { kSum, kMin, kMax, kOr };

/// The collectives of one process group. Every rank makes the same calls in the same order, from one thread
/// at a time. Tensors are flat, contiguous and on the group's device. A tensor collective starts after the
/// work already on the current stream, and takes effect in the order of the calls. Losing a peer throws
/// PeerError.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual int rank() const = 0;
  virtual int world_size() const = 0;

  /// Slice r of `full` becomes rank r's `shard`. The shard has `full`'s type or is fp32 and rounded on
  /// the way. It may be this rank's own slice of `full`.
  [[nodiscard]] virtual std::unique_ptr<Work> all_gather(const at::Tensor& shard, const at::Tensor& full) = 0;

  /// Adds up, in fp32, this rank's slice of every rank's `full` onto `shard` (fp32), and adds the
  /// result's sum of squares to `squares`, as ops::accumulate does. `full` has the same type on all
  /// ranks; it may be shorter than world_size x shard, or empty, and the rest counts as zeros. With
  /// kZeros, `shard` may be this rank's own slice of `full`.
  [[nodiscard]] virtual std::unique_ptr<Work> reduce_scatter(const at::Tensor& full, const at::Tensor& shard,
                                                             ops::Onto onto, const at::Tensor& squares) = 0;

  /// On host memory, in place. Blocks for the other ranks, but not for the device or for tensor
  /// collectives under way. Every rank gets the same bits.
  virtual void all_reduce(std::span<double> values, Reduction reduction) = 0;
  virtual void all_reduce(std::span<std::int64_t> values, Reduction reduction) = 0;

  /// Returns an event that passes when the GPU has finished the tensor collectives started so far.
  virtual StreamEvent latest() const = 0;
  /// Blocks until every rank has finished its tensor collectives, so that any of them may exit.
  virtual void drain() = 0;
  /// Gives up NCCL's communicator, after drain(). No tensor collective may follow.
  virtual void close() = 0;
};

}  // namespace shardrun::comm
