#pragma once

#include <string>
#include <vector>

struct sockaddr;

namespace shardrun {

/// An IPv4 or IPv6 address as text, without its port.
std::string numeric_address(const sockaddr* address);

struct HostAddress {
  std::string interface;
  std::string address;
  bool up = false;
};

/// The IP addresses of this host's network interfaces, IPv4 first.
std::vector<HostAddress> host_addresses();

}  // namespace shardrun
