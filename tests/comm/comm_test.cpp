#include <cmath>
#include <csignal>
#include <latch>
#include <numeric>

#include <ATen/Parallel.h>
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/base/error.h"
#include "runtime/comm/backend_transport.h"
#include "runtime/comm/link.h"
#include "runtime/comm/shared_segment.h"
#include "tests/comm/ranks.h"
#include "tests/support/temp_folder.h"

namespace shardrun::test {
namespace {

using comm::Collectives;
using comm::Reduction;
using config::Transport;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

enum class Mode { kShmInline, kShmOverlapped, kShmMixed, kGloo };

comm::GroupOptions options_for(Mode mode, int rank, int world_size) {
  // The ranks are threads already.
  at::set_num_threads(1);
  return {.rank = rank,
          .world_size = world_size,
          .transport = mode == Mode::kGloo ? Transport::kGloo : Transport::kShm,
          .timeout = std::chrono::seconds(200),
          .overlap = mode == Mode::kShmOverlapped || (mode == Mode::kShmMixed && rank % 2 == 1)};
}

void run(Mode mode, int world_size, const RankBody& body) {
  on_threads(world_size, [&](KeyValueStore& store, int rank) {
    body(*comm::connect(store, options_for(mode, rank, world_size)));
  });
}

std::int64_t count_ranks(Collectives& group) {
  std::int64_t count = 1;
  group.all_reduce({&count, 1}, Reduction::kSum);
  return count;
}

void gather(Collectives& group, std::int64_t numel, at::ScalarType dtype = at::kFloat) {
  group.all_gather(at::zeros({numel}), at::zeros({numel * group.world_size()}, dtype))->wait();
}

void check_all_reduce(Collectives& group) {
  const int world = group.world_size();
  for (const auto& [reduction, first, second] : {std::tuple{Reduction::kSum, world * (world - 1) / 2, world},
                                                 {Reduction::kMin, 0, 1},
                                                 {Reduction::kMax, world - 1, 1}}) {
    // Too large for a double to hold exactly.
    constexpr std::int64_t kLarge = (std::int64_t{1} << 60) + 1;
    std::vector<std::int64_t> integers{group.rank(), kLarge};
    group.all_reduce(integers, reduction);
    EXPECT_THAT(integers, ElementsAre(first, second * kLarge));

    std::vector<double> reals{group.rank() * 0.5, group.rank() == world - 1 ? std::nan("") : 1.0};
    group.all_reduce(reals, reduction);
    EXPECT_THAT(reals, ElementsAre(first * 0.5, testing::IsNan()));
  }
  std::int64_t bits = (std::int64_t{1} << (63 - group.rank())) | 1;
  group.all_reduce({&bits, 1}, Reduction::kOr);
  EXPECT_EQ(bits, (std::int64_t{-1} << (64 - world)) | 1);
  std::vector<double> many(5001);
  std::iota(many.begin(), many.end(), group.rank());
  group.all_reduce(many, Reduction::kMax);
  for (int i = 0; i < std::ssize(many); ++i) ASSERT_EQ(many[i], i + world - 1);
  group.all_reduce(std::span<double>(), Reduction::kSum);
}

/// For ranks that are processes.
class FolderStore : public comm::MemoryStore {
 public:
  void set(const std::string& key, const std::string& value) override { folder_.write(key, value); }

  std::string get(const std::string& key) override {
    while (!std::filesystem::exists(folder_.path() / key))
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return read_file(folder_.path() / key);
  }

 private:
  TempFolder folder_;
};

class CpuCollectives : public testing::TestWithParam<Mode> {};

void PrintTo(Mode mode, std::ostream* out) {
  constexpr std::array kNames{"ShmInline", "ShmOverlapped", "ShmMixed", "Gloo"};
  *out << kNames.at(static_cast<std::size_t>(mode));
}

INSTANTIATE_TEST_SUITE_P(Transports, CpuCollectives,
                         testing::Values(Mode::kShmInline, Mode::kShmMixed, Mode::kGloo));

TEST_P(CpuCollectives, MatchPlainArithmeticOnOneToFourRanks) {
  for (int world_size = 1; world_size <= 4; ++world_size) {
    run(GetParam(), world_size, [](Collectives& group) {
      for (const std::int64_t numel : {0, 1, 1031}) check_every_form(group, c10::kCPU, numel);
      check_all_gather(group, c10::kCPU, 33, at::kLong, at::kLong, false);
      check_all_reduce(group);
    });
  }
  run(GetParam(), 3, [](Collectives& group) {
    check_long_sum(group, c10::kCPU);
    // Several messages long on every transport.
    constexpr std::int64_t kLong = 600'011;
    const auto ragged = [](int rank) { return (rank + 1) * (kLong - 100'003); };
    check_all_gather(group, c10::kCPU, kLong, at::kFloat, at::kBFloat16, false);
    check_all_gather(group, c10::kCPU, kLong, at::kFloat, at::kFloat, true);
    check_all_to_all(group, c10::kCPU, kLong);
    check_reduce_scatter(group, c10::kCPU,
                         {.numel = kLong, .dtype = at::kBFloat16, .onto = ops::Onto::kContent});
    check_reduce_scatter(group, c10::kCPU, {.numel = kLong, .in_place = true, .length = ragged});
  });
}

TEST_P(CpuCollectives, DifferentCallsAreAnErrorOnEveryRank) {
  const auto expect_error = [](const std::string& text, const RankBody& body) {
    std::latch failed(2);
    run(GetParam(), 2, [&](Collectives& group) {
      EXPECT_THAT([&] { body(group); },
                  ThrowsMessage<Error>(AllOf(HasSubstr("different collective"), HasSubstr(text))));
      failed.arrive_and_wait();
    });
  };
  expect_error("900000 x Float", [](Collectives& group) { gather(group, group.rank() == 0 ? 0 : 900'000); });
  expect_error("8 x Half",
               [](Collectives& group) { gather(group, 8, group.rank() == 0 ? at::kHalf : at::kBFloat16); });
  expect_error("reduce_scatter", [](Collectives& group) {
    if (group.rank() == 0) return gather(group, 8);
    group.reduce_scatter(at::zeros({16}), at::zeros({8}), ops::Onto::kZeros, {})->wait();
  });
  expect_error("all_reduce (max)", [](Collectives& group) {
    double value = 0;
    group.all_reduce({&value, 1}, group.rank() == 0 ? Reduction::kSum : Reduction::kMax);
  });
  if (GetParam() == Mode::kGloo) return;
  expect_error("all_reduce",
               [](Collectives& group) { group.rank() == 0 ? void(count_ranks(group)) : gather(group, 8); });
}

TEST_P(CpuCollectives, AKilledPeerIsNamed) {
  FolderStore store;
  const pid_t child = ::fork();
  if (child == 0) {
    const auto group = comm::connect(store, options_for(GetParam(), 2, 3));
    count_ranks(*group);
    ::pause();
  }
  std::array<std::string, 2> causes;
  std::latch connected(2);
  std::latch failed(2);
  on_threads(2, [&](KeyValueStore& /*unused*/, int rank) {
    const auto group = comm::connect(store, options_for(GetParam(), rank, 3));
    EXPECT_EQ(count_ranks(*group), 3);
    connected.arrive_and_wait();
    if (rank == 0) ::kill(child, SIGKILL);
    try {
      gather(*group, 8);
      ADD_FAILURE() << "the gather succeeded";
    } catch (const PeerError& error) {
      causes.at(rank) = error.what();
    }
    EXPECT_THROW(count_ranks(*group), PeerError);
    failed.arrive_and_wait();
  });
  // Over Gloo, a rank may hear first from one that has given up.
  EXPECT_THAT(
      causes,
      testing::Contains(HasSubstr("rank 2 went away")).Times(testing::Ge(GetParam() == Mode::kGloo ? 1 : 2)));
  EXPECT_EQ(::waitpid(child, nullptr, 0), child);
}

TEST(Collectives, ASilentPeerIsNamedAfterTheTimeout) {
  for (const auto mode : {Mode::kShmInline, Mode::kGloo}) {
    std::latch failed(2);
    on_threads(2, [&](KeyValueStore& store, int rank) {
      comm::GroupOptions options = options_for(mode, rank, 2);
      options.timeout = std::chrono::seconds(3);
      const auto group = comm::connect(store, options);
      if (rank == 0) {
        EXPECT_THAT([&] { count_ranks(*group); }, ThrowsMessage<PeerError>(HasSubstr("rank 1")));
      }
      failed.arrive_and_wait();
    });
  }
}

TEST(Collectives, AnOverlappedCallBlocksNeitherItsCallerNorTheGroupsEnd) {
  for (const auto mode : {Mode::kShmOverlapped, Mode::kGloo}) {
    std::latch closed(2);
    on_threads(2, [&](KeyValueStore& store, int rank) {
      Activity activity;
      comm::GroupOptions options = options_for(mode, rank, 2);
      options.activity = &activity;
      auto group = comm::connect(store, options);
      gather(*group, 8);
      count_ranks(*group);
      if (rank == 0) {
        const auto never_joined = group->all_gather(at::zeros({8}), at::zeros({16}));
        while (activity.reached < 2) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        group = nullptr;
        EXPECT_THROW(never_joined->wait(), PeerError);
        EXPECT_THAT((std::array<std::int64_t, 3>{activity.rounds, activity.enqueued, activity.completed}),
                    ElementsAre(1, 2, 1));
        EXPECT_GT(activity.waited_nanoseconds, 0);
      }
      closed.arrive_and_wait();
    });
  }
}

TEST(Collectives, TheProgressThreadStartsNoThreadsOfItsOwn) {
  const auto threads = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
  };
  on_threads(2, [&](KeyValueStore& store, int rank) {
    at::set_num_threads(4);
    const auto group = comm::connect(store, {.rank = rank, .world_size = 2});
    const at::Tensor full = at::zeros({1 << 21}, at::kBFloat16);
    const at::Tensor shard = at::zeros({1 << 20});
    count_ranks(*group);
    const auto before = threads();
    count_ranks(*group);

    group->reduce_scatter(full, shard, ops::Onto::kContent, {})->wait();
    group->all_gather(shard, full)->wait();

    EXPECT_LE(threads(), before);
    count_ranks(*group);
  });
}

TEST(Connect, ChoosesByHostAndRefusesWhatCannotWork) {
  on_threads(2, [](KeyValueStore& store, int rank) {
    comm::GroupOptions options{.rank = rank, .world_size = 2, .host = std::to_string(rank)};
    EXPECT_EQ(count_ranks(*comm::connect(store, options)), 2);

    const auto expect_refusal = [&](Transport transport, c10::Device device, const std::string& text) {
      options.transport = transport;
      options.device = device;
      EXPECT_THAT([&] { comm::connect(store, options); }, ThrowsMessage<InputError>(HasSubstr(text)));
    };
    expect_refusal(Transport::kShm, c10::kCPU, "ranks 0 and 1 are on different hosts");
    expect_refusal(Transport::kNccl, c10::kCPU, "nccl, which needs GPUs");
    expect_refusal(Transport::kGloo, c10::kCUDA, "gloo, which is for CPUs");
  });

  run(Mode::kShmInline, 1, [](Collectives& group) {
    EXPECT_THROW(group.all_gather(at::zeros({4}), at::zeros({5}))->wait(), Error);
    EXPECT_THROW(group.all_gather(at::zeros({4}, at::kHalf), at::zeros({4}))->wait(), Error);
    EXPECT_THROW(group.reduce_scatter(at::zeros({5}), at::zeros({4}), ops::Onto::kZeros, {})->wait(), Error);
  });
}

TEST(Connect, SharedMemoryGoesOnlyToRanksWithTheSecret) {
  on_threads(2, [](KeyValueStore& store, int rank) {
    const comm::GroupOptions options{.rank = rank, .world_size = 2};
    if (rank == 1) {
      comm::MemoryStore other;
      std::string invitation = store.get("segment");
      invitation.back() ^= 1;
      other.set("segment", invitation);
      EXPECT_THROW(comm::SharedSegment(other, "segment", options, 0), PeerError);
    }
    EXPECT_EQ(comm::SharedSegment(store, "segment", options, 4096).bytes(), 4096);
  });
}

TEST(Connect, SharedMemoryFitsASmallFileSizeLimit) {
  rlimit before{};
  ::getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{.rlim_cur = 200'000, .rlim_max = before.rlim_max};
  ::setrlimit(RLIMIT_FSIZE, &small);
  run(Mode::kShmInline, 3, [](Collectives& group) { check_every_form(group, c10::kCPU, 10'007); });
  ::setrlimit(RLIMIT_FSIZE, &before);
}

class GlooTransport final : public comm::BackendTransport {
 public:
  GlooTransport(KeyValueStore& store, const comm::GroupOptions& options, comm::Summing summing)
      : BackendTransport(options, summing, 4096), gloo_(comm::connect_gloo_backend(store, "", options)) {}

  void plain_all_gather(const at::Tensor& own, const at::Tensor& whole) override {
    at::Tensor input = own;
    at::Tensor output = whole;
    gloo_->_allgather_base(output, input)->wait();
  }

  void plain_all_to_all(const comm::Exchange& exchange) override {
    comm::Exchange own = exchange;
    gloo_->alltoall_base(own.to, own.from, own.receives, own.sends)->wait();
  }

  void plain_reduce_scatter(const at::Tensor& from, const at::Tensor& to) override {
    at::Tensor input = from;
    at::Tensor output = to;
    gloo_->_reduce_scatter_base(output, input)->wait();
  }

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
};

// The packing and chunking that NCCL's collectives get, with Gloo's standing in for them.
TEST(BackendTransport, MatchesPlainArithmetic) {
  for (const comm::Summing summing : {comm::Summing::kAllToAll, comm::Summing::kWidened}) {
    on_threads(3, [&](KeyValueStore& store, int rank) {
      Activity activity;
      const comm::GroupOptions options = options_for(Mode::kGloo, rank, 3);
      auto transport = std::make_unique<GlooTransport>(store, options, summing);
      Collectives group(options, activity,
                        {.rounds = comm::connect_gloo(store, "rounds", options, 64),
                         .transport = std::move(transport),
                         .runner = comm::host_runner(activity, /*overlap=*/false)});
      for (const std::int64_t numel : {0, 5, 701}) {
        check_every_form(group, c10::kCPU, numel, summing == comm::Summing::kAllToAll);
      }
      EXPECT_EQ(count_ranks(group), 3);
    });
  }
}

}  // namespace
}  // namespace shardrun::test
