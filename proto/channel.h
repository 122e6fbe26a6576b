#pragma once

#include <memory>
#include <string>

namespace grpc {
class ChannelInterface;
class ClientContext;
}  // namespace grpc

namespace shardrun::protocol {

inline constexpr int kMaxMessageBytes = 32 << 20;
inline constexpr const char* kAuthorizationKey = "authorization";

/// The value of the authorization metadata.
inline std::string bearer(const std::string& token) { return "Bearer " + token; }

/// A client's way to one job's coordinator. It connects on first use, and never through a proxy.
class Channel {
 public:
  /// `address` is host:port.
  Channel(const std::string& address, std::string token);

  const std::shared_ptr<grpc::ChannelInterface>& get() const { return channel_; }
  /// The context of one call, with the token.
  std::unique_ptr<grpc::ClientContext> new_call() const;

 private:
  std::shared_ptr<grpc::ChannelInterface> channel_;
  std::string token_;
};

}  // namespace shardrun::protocol
