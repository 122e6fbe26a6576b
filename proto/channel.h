#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace grpc {
class ChannelInterface;
class ClientContext;
}  // namespace grpc

// Note "Tokens". A token is one word, and all that a client needs: SECRET for a server on the loopback
// interface, or SECRET.PIN for one that speaks TLS. PIN is the SHA-256 of the server's public key, and the
// client sends nothing to a server with another key. So no host name or authority has to be trusted.

namespace shardrun::protocol {

inline constexpr int kMaxMessageBytes = 32 << 20;
inline constexpr const char* kAuthorizationKey = "authorization";
inline constexpr char kPinSeparator = '.';

/// The value of the authorization metadata.
inline std::string bearer(const std::string& token) { return "Bearer " + token; }

/// The pin of the first certificate in `pem`, in hexadecimal; unset if there is none.
std::optional<std::string> pin_of(std::string_view pem);

struct Address {
  /// A name or a literal, without brackets.
  std::string host;
  /// 0 if none was given.
  int port = 0;

  /// Takes host, host:port, an IPv6 literal or [literal]:port. Unset for anything else.
  static std::optional<Address> parse(std::string_view text);

  std::string text() const;
  bool is_loopback() const { return host == "127.0.0.1" || host == "::1" || host == "localhost"; }
  bool is_wildcard() const { return host == "0.0.0.0" || host == "::"; }
};

struct ChannelOptions {
  /// If set, calls fail with UNAVAILABLE about this long after the server's host last answered.
  std::optional<std::chrono::milliseconds> silence_limit;
};

/// A client's own connection to one server. It connects on first use, and never through a proxy. A call
/// with set_wait_for_ready(true) tries again at least once a second until the server is there.
class Channel {
 public:
  /// `address` is host:port. Throws InputError if it is not, if the token is malformed, or if the token
  /// would leave this host unencrypted.
  Channel(const std::string& address, std::string token, const ChannelOptions& options = {});

  const std::shared_ptr<grpc::ChannelInterface>& get() const { return channel_; }
  /// The context of one call, with the token.
  std::unique_ptr<grpc::ClientContext> new_call() const;

 private:
  std::shared_ptr<grpc::ChannelInterface> channel_;
  std::string token_;
};

}  // namespace shardrun::protocol
