#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>

#include <c10/util/intrusive_ptr.h>

#include "runtime/base/key_value_store.h"
#include "runtime/comm/call.h"
#include "runtime/comm/group_options.h"

namespace c10d {
class Backend;
}

namespace shardrun::comm {

enum class Pattern {
  /// Every rank gets what is in outbox(0).
  kShare,
  /// Rank r gets what is in outbox(r).
  kScatter,
};

/// Exchanges messages of bounded size between all ranks, in host memory. In lockstep, each rank fills its
/// outboxes, calls exchange() and reads its inboxes. Only abort() may be called from a second thread.
class Link {
 public:
  Link(int rank, int world_size) : rank_(rank), world_size_(world_size) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  int rank() const { return rank_; }
  int world_size() const { return world_size_; }

  /// The most bytes in one message: a multiple of 64, and the same on every rank.
  virtual std::int64_t capacity(Pattern pattern) const = 0;
  /// Where to write the message for `peer`. It is valid for the next exchange only.
  virtual std::byte* outbox(int peer) = 0;
  /// The message from `peer`, which may be this rank. It is valid until an outbox is next written.
  virtual std::byte* inbox(int peer, Pattern pattern) = 0;
  /// Makes the exchange under way, and later ones, fail without waiting for a peer.
  virtual void abort() = 0;

  /// Blocks for the other ranks. After a failure the ranks are out of step, so every later call throws it
  /// too.
  void exchange(const Call& call, Pattern pattern, std::int64_t bytes) {
    if (failure_) std::rethrow_exception(failure_);
    try {
      transfer(call, pattern, bytes);
      for (int peer = 0; peer < world_size_; ++peer) {
        if (peer != rank_) check_agreement(call, rank_, received_call(peer), peer);
      }
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

 private:
  virtual void transfer(const Call& call, Pattern pattern, std::int64_t bytes) = 0;
  virtual Call received_call(int peer) const = 0;

  int rank_;
  int world_size_;
  std::exception_ptr failure_;
};

/// There are two links so that a small all-reduce never queues behind a tensor.
struct Links {
  std::unique_ptr<Link> rounds;
  std::unique_ptr<Link> tensors;
};

inline constexpr std::int64_t kRoundBytes = 16 << 10;

/// Links through shared memory, for ranks on one host. Every rank calls it.
Links connect_shm(KeyValueStore& store, const std::string& prefix, const GroupOptions& options);

/// A link over Gloo connections of its own, for messages of up to `capacity` bytes. Every rank calls it.
std::unique_ptr<Link> connect_gloo(KeyValueStore& store, const std::string& prefix,
                                   const GroupOptions& options, std::int64_t capacity);

/// A ProcessGroupGloo that listens on `options.address` only. Every rank calls it.
c10::intrusive_ptr<c10d::Backend> connect_gloo_backend(KeyValueStore& store, const std::string& prefix,
                                                       const GroupOptions& options);

}  // namespace shardrun::comm
