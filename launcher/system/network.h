#pragma once

#include <chrono>
#include <string>
#include <thread>

#include "launcher/system/descriptor.h"

namespace shardrun::launcher {

/// A TCP connection, with the numeric addresses of its ends.
struct Connection {
  Descriptor socket;
  std::string local_address;
  std::string remote_address;
};

/// Tries each of the host's addresses, IPv4 first. Throws Error, with the reason alone.
Connection connect_to(const std::string& host, int port, std::chrono::milliseconds patience);

/// The first of the addresses of `host` that is this host's own; empty if there is none.
std::string own_address(const std::string& host);

/// The name of the interface that has `address`; empty if there is none.
std::string interface_of(const std::string& address);

/// The address that the user wants this host to advertise: `local_addr`, or else that of the first interface
/// in GLOO_SOCKET_IFNAME. Empty if neither is given. Throws InputError.
std::string chosen_address(const std::string& local_addr);

/// Why a server could not listen there now; empty if it could.
std::string obstacle_to_listening(const std::string& host, int port);

/// Whether `host` is "localhost" or a numeric loopback address.
bool is_loopback_name(const std::string& host);

/// Keeps a free TCP port from everyone else until it is destroyed. Throws Error.
class ReservedPort {
 public:
  /// Reserves it at one numeric address of this host, or at all of them if `address` is empty.
  explicit ReservedPort(const std::string& address = {});

  int port() const { return port_; }
  int descriptor() const { return socket_.get(); }

 private:
  Descriptor socket_;
  int port_ = 0;
};

/// Tells whoever connects a random word, by which a preflight knows that an address leads to this agent and
/// not to another host that has the same one. It reads nothing.
class Beacon {
 public:
  /// `address` is as for ReservedPort.
  Beacon(const std::string& address, std::string badge);
  ~Beacon() { stop_.write_end = Descriptor(); }

  int port() const { return listener_.port(); }

  /// What the beacon at that address says. Throws Error, with the reason alone.
  static std::string ask(const std::string& address, int port, std::chrono::milliseconds patience);

 private:
  void serve() const;

  const ReservedPort listener_;
  const std::string badge_;
  Pipe stop_ = Pipe::open();
  std::jthread thread_;
};

/// Whether this process is the first on its host to ask with `name`. It stays so for life.
bool is_first_to_claim(const std::string& name);

}  // namespace shardrun::launcher
