#include "library/torch_store.h"

#include <utility>

#include <netdb.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <unistd.h>

#include "library/environment.h"
#include "runtime/base/host_network.h"

namespace shardrun::library {
namespace {

constexpr const char* kLoopback = "127.0.0.1";

class TorchStore final : public KeyValueStore {
 public:
  TorchStore(c10::intrusive_ptr<c10d::Store> store, std::chrono::seconds timeout)
      : store_(std::move(store)), timeout_(timeout) {}

  void set(const std::string& key, const std::string& value) override {
    store_->set(prefix_ + key, std::vector<std::uint8_t>(value.begin(), value.end()));
  }

  /// It polls, since a thread that waits in PyTorch's client locks the others out.
  std::string get(const std::string& key) override { return poll(key, timeout_); }

  std::optional<std::string> try_get(const std::string& key) override {
    if (!store_->check({prefix_ + key})) return std::nullopt;
    const std::vector<std::uint8_t> value = store_->get(prefix_ + key);
    return std::string(value.begin(), value.end());
  }

  std::int64_t add(const std::string& key, std::int64_t amount) override {
    return store_->add(prefix_ + key, amount);
  }
  bool erase(const std::string& key) override { return store_->deleteKey(prefix_ + key); }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  std::chrono::seconds timeout_;
  /// The agent's store outlives a restart.
  std::string prefix_ = fmt::format("shardrun/{}/", variable("TORCHELASTIC_RESTART_COUNT"));
};

bool is_loopback(const std::string& address) { return address.starts_with("127.") || address == "::1"; }

/// Empty if there is no route. Connecting a datagram socket sends nothing.
std::string address_towards(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), "9", &hints, &found) != 0) return "";
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  const int descriptor = ::socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  sockaddr_storage own{};
  socklen_t length = sizeof own;
  auto* address = reinterpret_cast<sockaddr*>(&own);
  const bool routed = ::connect(descriptor, found->ai_addr, found->ai_addrlen) == 0 &&
                      ::getsockname(descriptor, address, &length) == 0;
  ::close(descriptor);
  return routed ? numeric_address(address) : "";
}

/// Of the interface, or with no name of the first that is up and not the loopback.
std::string address_of_interface(const std::string& name) {
  for (const HostAddress& one : host_addresses()) {
    if (name.empty() ? one.up && !is_loopback(one.address) : name == one.interface) return one.address;
  }
  return "";
}

}  // namespace

std::unique_ptr<KeyValueStore> wrap_store(const c10::intrusive_ptr<c10d::Store>& store,
                                          std::chrono::seconds timeout) {
  return std::make_unique<TorchStore>(store, timeout);
}

std::unique_ptr<KeyValueStore> open_master_store(const World& world, std::chrono::seconds timeout) {
  const std::string host = variable("MASTER_ADDR");
  const int port = integer_variable("MASTER_PORT").value_or(0);
  if (host.empty() || port == 0 || port > UINT16_MAX) {
    throw InputError(
        "the world has {} ranks, but MASTER_ADDR and MASTER_PORT do not say where their rendezvous is; "
        "start the program with `shardrun run` or torchrun",
        world.size);
  }
  c10d::TCPStoreOptions options;
  options.port = port;
  options.isServer = world.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.waitWorkers = false;
  options.timeout = timeout;
  options.multiTenant = true;
  return wrap_store(c10::make_intrusive<c10d::TCPStore>(host, options), timeout);
}

std::string own_address() {
  if (const std::string names = variable("GLOO_SOCKET_IFNAME"); !names.empty()) {
    std::string address = address_of_interface(names.substr(0, names.find(',')));
    if (address.empty()) throw InputError("GLOO_SOCKET_IFNAME is {}, which has no address here", names);
    return address;
  }
  const std::string master = variable("MASTER_ADDR");
  if (master == "localhost" || is_loopback(master)) return kLoopback;
  std::string address = master.empty() ? "" : address_towards(master);
  // A host's own name often resolves to the loopback, which is of no use to the other hosts.
  if (address.empty() || is_loopback(address)) address = address_of_interface("");
  return address.empty() ? kLoopback : address;
}

}  // namespace shardrun::library
