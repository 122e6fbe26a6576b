#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include <shardrun/v1/agents.grpc.pb.h>

#include "launcher/core/events.h"
#include "proto/channel.h"
#include "runtime/base/serial_queue.h"

namespace shardrun::launcher {

/// An agent's gRPC connection to the coordinator. Safe from any thread, but only one may read.
class AgentLink {
 public:
  AgentLink(const std::string& address, const std::string& token);
  ~AgentLink() { cancel(); }

  /// Call this first. It sends the application and returns the first order, or throws Error if none comes
  /// within `patience`.
  v1::AgentOrder join(const v1::AgentMessage& application, Seconds patience);

  /// Blocks for the next order; unset once the stream has ended.
  std::optional<v1::AgentOrder> read();
  /// Messages arrive in order. This does not block.
  void send(v1::AgentMessage message);
  /// Blocks while the coordinator is far behind with its reading.
  void await_room();
  bool renew(const v1::AgentOrder::Welcome& welcome, Seconds patience);
  /// Ends every call.
  void cancel();

 private:
  const protocol::Channel channel_;
  v1::Agents::Stub stub_;
  const std::unique_ptr<grpc::ClientContext> call_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::AgentMessage, v1::AgentOrder>> stream_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t unsent_ = 0;
  grpc::ClientContext* renewal_ = nullptr;
  bool closed_ = false;
  SerialQueue writer_;
};

}  // namespace shardrun::launcher
