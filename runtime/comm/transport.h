#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/comm/link.h"
#include "runtime/ops/flat.h"

namespace shardrun::comm {

/// The arguments of Collectives::reduce_scatter.
struct Summation {
  at::Tensor full;
  at::Tensor shard;
  ops::Onto onto;
  at::Tensor squares;
};

/// The arguments of Collectives::all_to_all. `from` is the messages to all ranks end to end, and `to` is
/// those from them. `sends` and `receives` give their lengths, by rank.
struct Exchange {
  at::Tensor from;
  at::Tensor to;
  std::vector<std::int64_t> sends;
  std::vector<std::int64_t> receives;
};

/// Carries out tensor collectives, whose arguments have been checked, on the calling thread and its
/// current stream. When and where that happens is up to a Runner.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void all_gather(const Call& call, const at::Tensor& shard, const at::Tensor& full) = 0;
  virtual void reduce_scatter(const Call& call, const Summation& sum) = 0;
  virtual void all_to_all(const Call& call, const Exchange& exchange) = 0;
  /// From any thread: makes a call that is blocked on a peer fail.
  virtual void abort() {}
  /// From any thread: throws if a collective that a device has yet to finish never will.
  virtual void check() {}
  /// Gives up the connections, once every rank has finished its collectives.
  virtual void close() {}
};

/// While this lives, operators bypass the engine's interceptor, autocast and the user's dispatch modes.
class PlainDispatch {
  c10::impl::ForceDispatchKeyGuard guard_{c10::default_included_set, c10::default_excluded_set};
};

/// For a world of one, on any device.
std::unique_ptr<Transport> solo_transport();

/// For host tensors, one message's worth at a time.
std::unique_ptr<Transport> link_transport(std::unique_ptr<Link> link);

/// Elements [begin, begin + numel) of a flat tensor, as far as it reaches. Bypasses the dispatcher,
/// where the caller may be in the middle of paging a parameter in.
at::Tensor slice(const at::Tensor& flat, std::int64_t begin, std::int64_t numel);

/// Copies a flat tensor, converting as ops::convert does if the types differ. It skips a copy onto itself.
void copy_flat(const at::Tensor& from, const at::Tensor& to);

}  // namespace shardrun::comm
