#include "runtime/comm/shared_segment.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <system_error>

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "runtime/base/error.h"

namespace shardrun::comm {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kTokenLength = 32;

/// What a rank says when it has connected.
struct Greeting {
  std::array<char, kTokenLength> secret;
  int rank;
};

[[noreturn]] void fail(std::string_view action) {
  const std::string cause = std::generic_category().message(errno);
  throw Error("cannot {} for shared-memory collectives: {}; set collectives to gloo to do without", action,
              cause);
}

std::string random_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

Descriptor new_socket() {
  const int socket = ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (socket < 0) fail("create a socket");
  return Descriptor(socket);
}

/// `attach` is bind or connect.
bool attach_to(decltype(::connect) attach, const Descriptor& socket, const std::string& token) {
  sockaddr_un address{.sun_family = AF_UNIX};
  // The leading zero byte makes the name abstract.
  const std::string name = "shardrun-" + token;
  std::ranges::copy(name, &address.sun_path[1]);
  const socklen_t length = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  return TEMP_FAILURE_RETRY(attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), length)) == 0;
}

/// False if the deadline passes before any of them can be read.
bool await_input(std::vector<pollfd>& watched, Clock::time_point deadline) {
  constexpr int kSliceMilliseconds = 1000;
  while (Clock::now() < deadline) {
    const int ready = ::poll(watched.data(), watched.size(), kSliceMilliseconds);
    if (ready > 0) return true;
    if (ready < 0 && errno != EINTR) fail("wait on a socket");
  }
  return false;
}

/// A one-byte message with room for one descriptor.
struct Parcel {
  char byte = 0;
  iovec content{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{
      .msg_iov = &content, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

bool send_descriptor(const Descriptor& socket, int descriptor) {
  Parcel parcel;
  cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  header->cmsg_len = CMSG_LEN(sizeof(int));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
  return TEMP_FAILURE_RETRY(::sendmsg(socket.get(), &parcel.message, MSG_NOSIGNAL)) == 1;
}

std::optional<Descriptor> receive_descriptor(const Descriptor& socket) {
  Parcel parcel;
  if (TEMP_FAILURE_RETRY(::recvmsg(socket.get(), &parcel.message, MSG_CMSG_CLOEXEC)) != 1)
    return std::nullopt;
  const cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) return std::nullopt;
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
  return Descriptor(descriptor);
}

/// The rank at the other end, if it knows the secret.
std::optional<int> read_greeting(const Descriptor& socket, const std::string& secret) {
  Greeting greeting{};
  if (::recv(socket.get(), &greeting, sizeof greeting, MSG_DONTWAIT) != sizeof greeting) return std::nullopt;
  return std::ranges::equal(greeting.secret, secret) ? std::optional(greeting.rank) : std::nullopt;
}

/// A socket for each rank but 0. Callers are heard side by side, so a silent stranger delays nobody.
std::vector<Descriptor> admit_ranks(const Descriptor& listener, const std::string& secret,
                                    const GroupOptions& options) {
  const Clock::time_point deadline = Clock::now() + options.timeout;
  std::vector<Descriptor> sockets(options.world_size);
  std::vector<Descriptor> callers;
  for (int missing = options.world_size - 1; missing > 0;) {
    std::vector<pollfd> watched;
    watched.reserve(callers.size() + 1);
    for (const Descriptor& caller : callers) watched.push_back({.fd = caller.get(), .events = POLLIN});
    watched.push_back({.fd = listener.get(), .events = POLLIN});
    if (!await_input(watched, deadline)) {
      throw PeerError("{} of the ranks did not come for the shared memory within {} s", missing,
                      options.timeout.count());
    }
    for (std::size_t i = 0; i < callers.size(); ++i) {
      if (watched[i].revents == 0) continue;
      Descriptor caller = std::move(callers[i]);
      const int rank = read_greeting(caller, secret).value_or(0);
      if (rank <= 0 || rank >= options.world_size || sockets[rank].get() >= 0) continue;
      sockets[rank] = std::move(caller);
      --missing;
    }
    std::erase_if(callers, [](const Descriptor& caller) { return caller.get() < 0; });
    if (watched.back().revents == 0) continue;
    const int caller = TEMP_FAILURE_RETRY(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (caller < 0) fail("accept a rank");
    callers.emplace_back(caller);
  }
  return sockets;
}

}  // namespace

std::string host_identity() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  // Abstract sockets belong to a network namespace.
  std::error_code unknown;
  return fmt::format("{} {} {}", name.data(), boot,
                     std::filesystem::read_symlink("/proc/self/ns/net", unknown).string());
}

SharedSegment::SharedSegment(KeyValueStore& store, const std::string& key, const GroupOptions& options,
                             std::int64_t bytes) {
  const Descriptor memory =
      options.rank == 0 ? serve(store, key, options, bytes) : fetch(store, key, options);
  struct stat status{};
  if (::fstat(memory.get(), &status) != 0) fail("measure the memory");
  void* mapped = ::mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (mapped == MAP_FAILED) fail("map the memory");
  data_ = static_cast<std::byte*>(mapped);
  bytes_ = status.st_size;
}

SharedSegment::~SharedSegment() { ::munmap(data_, bytes_); }

Descriptor SharedSegment::serve(KeyValueStore& store, const std::string& key, const GroupOptions& options,
                                std::int64_t bytes) {
  Descriptor memory(::memfd_create("shardrun-collectives", MFD_CLOEXEC));
  if (memory.get() < 0 || ::ftruncate(memory.get(), bytes) != 0) fail("create the memory");

  const std::string token = random_token();
  const std::string secret = random_token();
  const Descriptor listener = new_socket();
  if (!attach_to(::bind, listener, token) || ::listen(listener.get(), SOMAXCONN) != 0)
    fail("listen on a socket");
  store.set(key, token + secret);

  sockets_ = admit_ranks(listener, secret, options);
  for (int rank = 1; rank < options.world_size; ++rank) {
    if (!send_descriptor(sockets_[rank], memory.get()))
      throw PeerError("rank {} went away while connecting", rank);
  }
  return memory;
}

Descriptor SharedSegment::fetch(KeyValueStore& store, const std::string& key, const GroupOptions& options) {
  const std::string invitation = store.get(key);
  Greeting greeting{.rank = options.rank};
  invitation.copy(greeting.secret.data(), kTokenLength, kTokenLength);

  const Descriptor& socket = sockets_.emplace_back(new_socket());
  std::vector<pollfd> watched{{.fd = socket.get(), .events = POLLIN}};
  if (attach_to(::connect, socket, invitation.substr(0, kTokenLength)) &&
      ::send(socket.get(), &greeting, sizeof greeting, MSG_NOSIGNAL) == sizeof greeting &&
      await_input(watched, Clock::now() + options.timeout)) {
    if (std::optional<Descriptor> memory = receive_descriptor(socket)) return std::move(*memory);
  }
  throw PeerError("rank 0 did not hand over the shared memory");
}

std::optional<int> SharedSegment::departed_rank() const {
  for (int rank = 0; rank < std::ssize(sockets_); ++rank) {
    // Nothing is sent after the hand-over, so any event is the end.
    pollfd watched{.fd = sockets_[rank].get(), .events = POLLIN};
    if (::poll(&watched, 1, 0) > 0) return rank;
  }
  return std::nullopt;
}

}  // namespace shardrun::comm
