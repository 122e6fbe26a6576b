#pragma once

#include <functional>
#include <memory>
#include <string>

#include "proto/worker_types.h"
#include "runtime/base/key_value_store.h"

namespace shardrun::worker {

/// A worker's gRPC connection: its stream to the coordinator, and the store. Safe from any thread.
class Link : public KeyValueStore {
 public:
  struct Options {
    std::string address;
    std::string token;
    int generation = 0;
    int rank = 0;
    /// Goes before every key in the store.
    std::string key_prefix;
    /// Called, on the link's thread, if the coordinator goes away or ends the stream.
    std::function<void()> on_loss;
  };

  /// Blocks until the coordinator has sent the assignment. Throws Error if it refuses.
  static std::unique_ptr<Link> open(Options options);

  virtual const protocol::Assignment& assignment() const = 0;
  virtual protocol::Requests requests() const = 0;
  /// Whether some thread is blocked in get().
  virtual bool waits_for_store() const = 0;

  /// Reports arrive in order. This one does not block.
  virtual void send(const protocol::Report& report) = 0;
  /// Blocks until the coordinator has acted on the report, or is gone.
  virtual void deliver(const protocol::Report& report) = 0;
};

}  // namespace shardrun::worker
