#include "launcher/system/network.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "launcher/core/placement.h"
#include "launcher/system/this_host.h"
#include "runtime/base/host_network.h"

namespace shardrun::launcher {
namespace {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

[[noreturn]] void throw_reason(int error) { throw Error("{}", std::generic_category().message(error)); }

std::vector<SocketAddress> resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found); error != 0)
    throw Error("the name {} does not resolve ({})", host, ::gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  std::vector<SocketAddress> addresses;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
      if (entry->ai_family != family) continue;
      addresses.push_back({.size = entry->ai_addrlen});
      std::memcpy(addresses.back().get(), entry->ai_addr, entry->ai_addrlen);
    }
  }
  return addresses;
}

Descriptor open_socket(int family) {
  return Descriptor(::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

bool becomes_ready(int descriptor, short events, std::chrono::milliseconds patience) {
  pollfd watched{.fd = descriptor, .events = events};
  int count = 0;
  do {
    count = ::poll(&watched, 1, static_cast<int>(patience.count()));
  } while (count < 0 && errno == EINTR);
  return count > 0;
}

/// Returns an errno value.
int connect_socket(int socket, SocketAddress& address, std::chrono::milliseconds patience) {
  if (::connect(socket, address.get(), address.size) == 0) return 0;
  if (errno != EINPROGRESS) return errno;
  if (!becomes_ready(socket, POLLOUT, patience)) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof error;
  return ::getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
}

/// Holds no descriptor if the address cannot be had, and errno then says why.
Descriptor bound_to(SocketAddress address, int reuses = 0) {
  Descriptor socket = open_socket(address.storage.ss_family);
  if (socket.get() < 0) return socket;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &reuses, sizeof reuses);
  const int no = 0;
  if (address.storage.ss_family == AF_INET6)
    ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
  return ::bind(socket.get(), address.get(), address.size) == 0 ? std::move(socket) : Descriptor();
}

}  // namespace

Connection connect_to(const std::string& host, int port, std::chrono::milliseconds patience) {
  int error = EHOSTUNREACH;
  for (SocketAddress& address : resolve(host, port)) {
    Descriptor socket = open_socket(address.storage.ss_family);
    error = socket.get() < 0 ? errno : connect_socket(socket.get(), address, patience);
    SocketAddress local;
    if (error == 0 && ::getsockname(socket.get(), local.get(), &local.size) == 0)
      return {std::move(socket), numeric_address(local.get()), numeric_address(address.get())};
  }
  throw_reason(error);
}

std::string own_address(const std::string& host) {
  try {
    for (SocketAddress& address : resolve(host, 0)) {
      if (bound_to(address).get() >= 0) return numeric_address(address.get());
    }
    return {};
  } catch (const Error&) {
    return {};
  }
}

std::string interface_of(const std::string& address) {
  for (const HostAddress& own : host_addresses()) {
    if (own.address == address) return own.interface;
  }
  return {};
}

std::string chosen_address(const std::string& local_addr) {
  if (!local_addr.empty()) {
    std::string address = own_address(local_addr);
    if (address.empty())
      throw InputError("local_addr is {}, which is not an address of this host", local_addr);
    return address;
  }
  const std::string names = own_variable("GLOO_SOCKET_IFNAME");
  if (names.empty()) return {};
  for (const HostAddress& own : host_addresses()) {
    if (own.interface == names.substr(0, names.find(','))) return own.address;
  }
  throw InputError("GLOO_SOCKET_IFNAME is {}, but no interface of that name has an address on this host",
                   names);
}

std::string obstacle_to_listening(const std::string& host, int port) {
  int failure = 0;
  try {
    for (const SocketAddress& address : resolve(host, port)) {
      if (bound_to(address, /*reuses=*/1).get() >= 0) return "";
      failure = errno;
      if (failure == EADDRINUSE) return "the port is in use; choose another";
    }
  } catch (const Error& error) {
    return error.what();
  }
  return failure == EADDRNOTAVAIL ? "no interface of this host that is up has that address"
                                  : std::generic_category().message(failure);
}

bool is_loopback_name(const std::string& host) { return host == "localhost" || is_loopback(host); }

ReservedPort::ReservedPort(const std::string& address) {
  if (address.empty()) socket_ = bound_to(resolve("::", 0).front());
  if (socket_.get() < 0) socket_ = bound_to(resolve(address.empty() ? "0.0.0.0" : address, 0).front());
  SocketAddress bound;
  if (socket_.get() < 0 || ::getsockname(socket_.get(), bound.get(), &bound.size) != 0)
    throw_system_error("find a free port");
  // The port has the same offset in an IPv4 and an IPv6 address.
  port_ = ntohs(reinterpret_cast<sockaddr_in*>(bound.get())->sin_port);
}

Beacon::Beacon(const std::string& address, std::string badge) : listener_(address), badge_(std::move(badge)) {
  if (::listen(listener_.descriptor(), SOMAXCONN) != 0) throw_system_error("listen for the preflight");
  thread_ = std::jthread([this] { serve(); });
}

void Beacon::serve() const {
  std::array<pollfd, 2> watched{{{stop_.read_end.get(), POLLIN, 0}, {listener_.descriptor(), POLLIN, 0}}};
  while (watched[0].revents == 0) {
    if (::poll(watched.data(), watched.size(), -1) <= 0 || watched[1].revents == 0) continue;
    const Descriptor caller(
        ::accept4(listener_.descriptor(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (caller.get() >= 0) {
      ::send(caller.get(), badge_.data(), badge_.size(), MSG_NOSIGNAL);
    } else {
      // Without a pause, this loop would spin while the process is out of descriptors.
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
}

std::string Beacon::ask(const std::string& address, int port, std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  const Connection connection = connect_to(address, port, patience);
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
  if (!becomes_ready(connection.socket.get(), POLLIN, std::max(left, patience / 10))) throw_reason(ETIMEDOUT);
  std::string word(128, '\0');
  const ssize_t count = ::recv(connection.socket.get(), word.data(), word.size(), 0);
  if (count < 0) throw_reason(errno);
  word.resize(count);
  return word;
}

// A name in the abstract namespace leaves no file, and is freed with its process.
bool is_first_to_claim(const std::string& name) {
  static const Descriptor socket = open_socket(AF_UNIX);
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  if (::bind(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) return true;
  if (errno != EADDRINUSE) throw_system_error("choose a coordinator (give each node a node_rank)");
  return false;
}

}  // namespace shardrun::launcher
