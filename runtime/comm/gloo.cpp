#include <csignal>
#include <cstring>
#include <mutex>
#include <vector>

#include <ATen/ops/from_blob.h>
#include <sched.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "runtime/base/error.h"
#include "runtime/comm/c10d_store.h"
#include "runtime/comm/link.h"
#include "runtime/comm/muted_cout.h"

namespace shardrun::comm {
namespace {

/// Threads started meanwhile do not preempt whoever wakes them. Gloo's socket thread spins while a
/// connection is locked, and it is woken by the lock's holder: on a shared core, each message would
/// cost a whole time slice.
class BatchScheduling {
 public:
  BatchScheduling() : changed_(::sched_getscheduler(0) == SCHED_OTHER && set(SCHED_BATCH)) {}
  BatchScheduling(const BatchScheduling&) = delete;
  BatchScheduling& operator=(const BatchScheduling&) = delete;
  ~BatchScheduling() {
    if (changed_) set(SCHED_OTHER);
  }

 private:
  static bool set(int policy) {
    const sched_param no_priority{};
    return ::sched_setscheduler(0, policy, &no_priority) == 0;
  }

  bool changed_;
};

/// Gloo writes to its sockets without MSG_NOSIGNAL, so a lost peer could kill this rank too.
void survive_broken_pipes() {
  struct sigaction action{};
  if (::sigaction(SIGPIPE, nullptr, &action) == 0 && action.sa_handler == SIG_DFL)
    std::signal(SIGPIPE, SIG_IGN);
}

/// Sends and receives go straight to Gloo's socket thread. Its own collectives would add a worker
/// thread and a copy, and end the process if the ranks' sizes differ.
class GlooLink final : public Link {
 public:
  GlooLink(c10::intrusive_ptr<c10d::Backend> backend, const GroupOptions& options, std::int64_t capacity)
      : Link(options.rank, options.world_size),
        capacity_(capacity),
        timeout_(options.timeout),
        lines_(new Line[2 * world_size() * message_bytes() / sizeof(Line)]),
        backend_(std::move(backend)) {}

  std::int64_t capacity(Pattern /*pattern*/) const override { return capacity_; }
  std::byte* outbox(int peer) override { return outgoing(peer) + sizeof(Line); }

  std::byte* inbox(int peer, Pattern pattern) override {
    if (peer == rank()) return outbox(pattern == Pattern::kShare ? 0 : peer);
    return incoming(peer) + sizeof(Line);
  }

  void abort() override {
    const std::lock_guard lock(mutex_);
    aborted_ = true;
    for (const Pending& pending : pending_) pending.work->abort();
  }

 private:
  /// A message is a line that holds the Call, and then the bytes.
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };
  static_assert(sizeof(Call) <= sizeof(Line));

  struct Pending {
    int peer;
    c10::intrusive_ptr<c10d::Work> work;
  };

  std::int64_t message_bytes() const { return sizeof(Line) + capacity_; }
  std::byte* outgoing(int peer) const {
    return reinterpret_cast<std::byte*>(lines_.get()) + peer * message_bytes();
  }
  std::byte* incoming(int peer) const { return outgoing(world_size() + peer); }

  Call received_call(int peer) const override {
    Call call;
    std::memcpy(&call, incoming(peer), sizeof call);
    return call;
  }

  void transfer(const Call& call, Pattern pattern, std::int64_t bytes) override {
    for (int peer = 0; peer < (pattern == Pattern::kShare ? 1 : world_size()); ++peer) {
      std::memcpy(outgoing(peer), &call, sizeof call);
    }
    try {
      post(call, pattern, bytes);
      for (const Pending& pending : pending_) {
        talk_to(pending.peer, call, [&] {
          if (!pending.work->wait(timeout_)) throw Error("the group was closed");
        });
      }
    } catch (const PeerError&) {
      // A peer that waits for this rank, and not for the lost one, learns of it from the closed socket.
      forget_pending();
      backend_.reset();
      throw;
    }
    forget_pending();
  }

  void post(const Call& call, Pattern pattern, std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (aborted_) throw PeerError("the group was closed during {}", call.describe());
    for (int distance = 1; distance < world_size(); ++distance) {
      const int peer = (rank() + distance) % world_size();
      // Gloo takes a message that is shorter than the room for it.
      std::vector room{at::from_blob(incoming(peer), {message_bytes()}, at::kByte)};
      std::vector message{at::from_blob(outgoing(pattern == Pattern::kShare ? 0 : peer),
                                        {static_cast<std::int64_t>(sizeof(Line)) + bytes}, at::kByte)};
      talk_to(peer, call, [&] {
        pending_.push_back({peer, backend_->recv(room, peer, 0)});
        pending_.push_back({peer, backend_->send(message, peer, 0)});
      });
    }
  }

  void forget_pending() {
    const std::lock_guard lock(mutex_);
    pending_.clear();
  }

  template <typename Action>
  static void talk_to(int peer, const Call& call, const Action& action) {
    try {
      action();
    } catch (const std::exception& error) {
      throw PeerError("rank {} went away or fell silent during {}: {}", peer, call.describe(), error.what());
    }
  }

  std::int64_t capacity_;
  std::chrono::milliseconds timeout_;
  /// Uninitialised, so that only the boxes in use take memory.
  std::unique_ptr<Line[]> lines_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::mutex mutex_;
  std::vector<Pending> pending_;
  bool aborted_ = false;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> connect_gloo_backend(KeyValueStore& store, const std::string& prefix,
                                                       const GroupOptions& options) {
  const auto settings = c10d::ProcessGroupGloo::Options::create(options.timeout);
  settings->threads = 1;
  try {
    survive_broken_pipes();
    const BatchScheduling batch;
    settings->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(options.address));
  } catch (const std::exception&) {
    throw InputError("Gloo cannot listen on '{}'; give an address of this host", options.address);
  }
  try {
    // Gloo greets on every rank, and has no setting for it.
    const MutedCout muted;
    return c10::make_intrusive<c10d::ProcessGroupGloo>(c10::make_intrusive<C10dStore>(store, prefix),
                                                       options.rank, options.world_size, settings);
  } catch (const c10::Error& error) {
    throw PeerError("cannot reach the other ranks from {}: {}", options.address,
                    error.what_without_backtrace());
  }
}

std::unique_ptr<Link> connect_gloo(KeyValueStore& store, const std::string& prefix,
                                   const GroupOptions& options, std::int64_t capacity) {
  return std::make_unique<GlooLink>(connect_gloo_backend(store, prefix, options), options, capacity);
}

}  // namespace shardrun::comm
