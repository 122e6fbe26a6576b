#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <climits>
#include <vector>

#include <fmt/ranges.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/base/error.h"
#include "runtime/base/host_cores.h"
#include "runtime/comm/link.h"
#include "runtime/comm/shared_segment.h"

// Each rank has two slots on each link, and writes them in turn. An exchange is then a single barrier:
// whoever has passed barrier t knows that all have finished reading the slots of turn t - 1.
namespace shardrun::comm {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::int64_t kLineBytes = 64;
/// All tensor slots together. They count towards every rank's memory, and should stay in the cache.
constexpr std::int64_t kStagingBytes = 4 << 20;
constexpr std::int64_t kLeastSlotBytes = 256 << 10;

/// A lane is the part of the segment that one link uses.
enum Lane : std::uint8_t { kRounds, kTensors, kLanes };

struct alignas(kLineBytes) Barrier {
  std::atomic<std::int64_t> arrivals;
  /// The futex: turns that everyone has reached.
  alignas(kLineBytes) std::atomic<std::uint32_t> turns;
  std::atomic<int> sleepers;
};

struct Header {
  std::array<Barrier, kLanes> barriers;
  /// The first rank known to have left, plus 1.
  std::atomic<int> departed;
};

/// What one rank tells the others about its latest calls on one lane.
struct alignas(kLineBytes) Mailbox {
  std::array<Call, 2> calls;
  std::atomic<std::int64_t> turns;
  std::atomic<std::int64_t> sequence;
};

struct Member {
  std::array<Mailbox, kLanes> mailboxes;
  cpu_set_t cores;
};

/// The segment holds the Header, each rank's Member, each rank's slots for rounds, and then for tensors.
std::int64_t lane_offset(Lane lane, std::int64_t world_size) {
  return sizeof(Header) + world_size * (sizeof(Member) + (lane == kTensors ? 2 * kRoundBytes : 0));
}

std::int64_t segment_bytes(std::int64_t world_size) {
  const std::int64_t fixed = lane_offset(kTensors, world_size);
  const std::int64_t wanted = fixed + std::max(kStagingBytes, 2 * world_size * kLeastSlotBytes);
  // The limit on file sizes applies to this memory too.
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) != 0 || std::cmp_greater_equal(limit.rlim_cur, wanted)) return wanted;
  const std::int64_t least = fixed + 2 * world_size * world_size * kLineBytes;
  if (std::cmp_less(limit.rlim_cur, least)) {
    throw InputError(
        "shared memory needs a file size limit (ulimit -f) of {} bytes, not {}; raise it or set "
        "collectives to gloo",
        least, limit.rlim_cur);
  }
  return static_cast<std::int64_t>(limit.rlim_cur);
}

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

void wake_all(Barrier& barrier) {
  ::syscall(SYS_futex, &barrier.turns, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

/// Returns after 50 ms at the latest, which is how soon a dead peer is noticed.
void sleep_on(Barrier& barrier, std::uint32_t turns) {
  const timespec slice{.tv_nsec = 50'000'000};
  ++barrier.sleepers;
  ::syscall(SYS_futex, &barrier.turns, FUTEX_WAIT, turns, &slice, nullptr, 0);
  --barrier.sleepers;
}

/// How long a rank waits before it sleeps. A virtual machine wakes an idle core so late that the peer would
/// fall asleep at the next barrier, and so on in turns.
struct Patience {
  Clock::duration spinning = 1us;
  /// Offering its core to any other thread.
  Clock::duration awake = 0us;
};

class ShmLink final : public Link {
 public:
  ShmLink(std::shared_ptr<SharedSegment> segment, Lane lane, const GroupOptions& options)
      : Link(options.rank, options.world_size),
        segment_(std::move(segment)),
        lane_(lane),
        timeout_(options.timeout),
        header_(*reinterpret_cast<Header*>(segment_->data())),
        members_(reinterpret_cast<Member*>(segment_->data() + sizeof(Header))),
        slots_(segment_->data() + lane_offset(lane, world_size())) {
    const std::int64_t share = (segment_->bytes() - lane_offset(kTensors, world_size())) / (2 * world_size());
    slot_bytes_ = lane == kRounds ? kRoundBytes : share / kLineBytes * kLineBytes;
    piece_bytes_ = slot_bytes_ / world_size() / kLineBytes * kLineBytes;
    // Read by the others once they have passed their first barrier.
    if (lane == kRounds) ::sched_getaffinity(0, sizeof(cpu_set_t), &members_[rank()].cores);
  }

  /// The link for tensors goes unused, and early, in a group on GPUs.
  ~ShmLink() override {
    if (lane_ == kRounds) abort();
  }

  std::int64_t capacity(Pattern pattern) const override {
    return pattern == Pattern::kShare ? slot_bytes_ : piece_bytes_;
  }

  std::byte* outbox(int peer) override { return slot(rank(), turns_) + peer * piece_bytes_; }

  std::byte* inbox(int peer, Pattern pattern) override {
    return slot(peer, turns_ - 1) + (pattern == Pattern::kShare ? 0 : rank() * piece_bytes_);
  }

  void abort() override {
    record_departure(rank());
    for (Barrier& barrier : header_.barriers) wake_all(barrier);
  }

 private:
  std::byte* slot(int owner, std::int64_t turn) const {
    return slots_ + (2 * owner + turn % 2) * slot_bytes_;
  }
  Mailbox& mailbox(int owner) const { return members_[owner].mailboxes[lane_]; }
  Call received_call(int peer) const override { return mailbox(peer).calls[(turns_ - 1) % 2]; }

  void transfer(const Call& call, Pattern /*pattern*/, std::int64_t /*bytes*/) override {
    Mailbox& own = mailbox(rank());
    own.calls[turns_ % 2] = call;
    own.sequence.store(call.sequence, std::memory_order_relaxed);
    own.turns.store(++turns_, std::memory_order_relaxed);

    Barrier& barrier = header_.barriers[lane_];
    if (++barrier.arrivals == turns_ * world_size()) {
      barrier.turns = static_cast<std::uint32_t>(turns_);
      if (barrier.sleepers > 0) wake_all(barrier);
    } else {
      await(barrier, call);
    }
    if (turns_ == 1 && ranks_have_own_cores()) patience_ = {.spinning = 50us, .awake = 5ms};
  }

  void await(Barrier& barrier, const Call& call) {
    const auto before = static_cast<std::uint32_t>(turns_ - 1);
    const Clock::time_point start = Clock::now();
    while (barrier.turns == before && Clock::now() - start < patience_.spinning) relax();
    while (barrier.turns == before && Clock::now() - start < patience_.awake) ::sched_yield();
    while (barrier.turns == before) {
      if (header_.departed == 0) sleep_on(barrier, before);
      if (barrier.turns != before) return;
      if (const std::optional<int> peer = segment_->departed_rank()) record_departure(*peer);
      check_other_lane(call);
      // A rank that left after its last collective has released this barrier, so look at that last.
      if (const int departed = header_.departed; departed != 0 && barrier.turns == before) {
        throw PeerError("rank {} went away during {}", departed - 1, call.describe());
      }
      if (Clock::now() - start > timeout_ && barrier.turns == before) {
        throw PeerError("rank {} did not reach {} within {} s", fmt::join(laggards(), ", "), call.describe(),
                        timeout_.count());
      }
    }
  }

  /// A peer that waits in the same call on the other lane would never come.
  void check_other_lane(const Call& call) const {
    for (int peer = 0; peer < world_size(); ++peer) {
      if (members_[peer].mailboxes[lane_ == kRounds ? kTensors : kRounds].sequence != call.sequence) continue;
      throw Error("the ranks made different collective calls: rank {} is in {}, and rank {} in {}", rank(),
                  call.describe(), peer, lane_ == kRounds ? "a tensor collective" : "an all_reduce");
    }
  }

  void record_departure(int peer) {
    int none = 0;
    header_.departed.compare_exchange_strong(none, peer + 1);
  }

  std::vector<int> laggards() const {
    std::vector<int> ranks;
    for (int peer = 0; peer < world_size(); ++peer) {
      if (mailbox(peer).turns < turns_) ranks.push_back(peer);
    }
    return ranks;
  }

  /// Spinning pays only with a core for each rank. Otherwise the peer may be waiting for the spinner's core.
  bool ranks_have_own_cores() const {
    cpu_set_t all{};
    for (int peer = 0; peer < world_size(); ++peer) CPU_OR(&all, &all, &members_[peer].cores);
    return std::min(CPU_COUNT(&all), cpu_quota().value_or(INT_MAX)) >= world_size();
  }

  std::shared_ptr<SharedSegment> segment_;
  Lane lane_;
  std::chrono::seconds timeout_;
  Header& header_;
  Member* members_;
  std::byte* slots_;
  std::int64_t slot_bytes_ = 0;
  std::int64_t piece_bytes_ = 0;
  std::int64_t turns_ = 0;
  Patience patience_;
};

}  // namespace

Links connect_shm(KeyValueStore& store, const std::string& prefix, const GroupOptions& options) {
  const auto segment =
      std::make_shared<SharedSegment>(store, prefix + "shm", options, segment_bytes(options.world_size));
  return {.rounds = std::make_unique<ShmLink>(segment, kRounds, options),
          .tensors = std::make_unique<ShmLink>(segment, kTensors, options)};
}

}  // namespace shardrun::comm
