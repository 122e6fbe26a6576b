#include <cstdint>
#include <cstring>
#include <fstream>
#include <random>
#include <thread>
#include <vector>

#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "runtime/memory/cpu_allocator.h"

namespace shardrun::memory {
namespace {

constexpr std::int64_t kPage = 4096;
constexpr std::int64_t kMiB = 1 << 20;

std::int64_t page_faults() {
  rusage usage{};
  ::getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

struct ProcessBytes {
  std::int64_t addresses = 0;
  std::int64_t resident = 0;
  std::int64_t data = 0;
};

ProcessBytes process_bytes() {
  ProcessBytes pages;
  std::int64_t other = 0;
  std::ifstream("/proc/self/statm") >> pages.addresses >> pages.resident >> other >> other >> other >>
      pages.data;
  return {
      .addresses = pages.addresses * kPage, .resident = pages.resident * kPage, .data = pages.data * kPage};
}

/// Marks each of its pages, and expects to find the marks when it is freed.
class Block {
 public:
  explicit Block(std::int64_t bytes) : data_(c10::GetCPUAllocator()->allocate(bytes)), bytes_(bytes) {
    static std::atomic<unsigned char> next_mark = 0;
    mark_ = ++next_mark;
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(data_.get()) % (bytes >= kMiB ? kPage : 64), 0);
    auto* first = static_cast<unsigned char*>(data_.get());
    for (std::int64_t i = 0; i < bytes; i += kPage) first[i] = mark_;
    first[bytes - 1] = mark_;
  }
  Block(Block&&) = default;
  Block& operator=(Block&&) = default;

  ~Block() {
    const auto* first = static_cast<const unsigned char*>(data_.get());
    if (first == nullptr) return;
    bool intact = first[bytes_ - 1] == mark_;
    for (std::int64_t i = 0; i < bytes_; i += kPage) intact &= first[i] == mark_;
    EXPECT_TRUE(intact);
  }

 private:
  c10::DataPtr data_;
  std::int64_t bytes_;
  unsigned char mark_ = 0;
};

/// The allocations of a sharded transformer's step: an embedding that is gathered, later its gradient,
/// and in between activations that grow with the batch.
void replay_step(std::int64_t tokens) {
  constexpr std::int64_t kEmbedding = 103 * kMiB;
  constexpr std::int64_t kLayer = 13 * kMiB;
  const std::int64_t hidden = tokens * 3072;
  std::vector<Block> saved;
  {
    const Block embedding(kEmbedding);
    saved.emplace_back(hidden);
  }
  for (int layer = 0; layer < 6; ++layer) {
    const Block weights(kLayer);
    for (const std::int64_t bytes : {hidden, 3 * hidden, 8 * tokens, tokens * tokens, 4 * hidden, hidden}) {
      const Block temporary(bytes);
      saved.emplace_back(bytes);
    }
  }
  {
    const Block logits(tokens * 50'257);
  }
  while (saved.size() > 1) {
    const Block weights(kLayer);
    const Block gradient(kLayer / 3);
    saved.pop_back();
  }
  const Block embedding(kEmbedding);
  const Block gradient(kEmbedding);
}

class CpuAllocator : public testing::Test {
 protected:
  void SetUp() override {
    install_cpu_allocator();
    release_cached_memory();
  }
};

class CpuAllocatorPages : public CpuAllocator {
#ifdef __SANITIZE_ADDRESS__
  void SetUp() override { GTEST_SKIP() << "under AddressSanitizer, blocks come from its malloc"; }
#endif
};

TEST_F(CpuAllocatorPages, RaggedStepsMakeNoFaultsAndHoldLittleMoreThanTheyUse) {
  // Huge pages would hide 511 faults in 512.
  for (const int without_huge_pages : {1, 0}) {
    ::prctl(PR_SET_THP_DISABLE, without_huge_pages, 0, 0, 0);
    release_cached_memory();
    const std::int64_t resident_before = process_bytes().resident;
    std::minstd_rand random(without_huge_pages + 1);  // NOLINT(bugprone-random-generator-seed)
    const auto ragged_steps = [&](int steps) {
      for (int step = 0; step < steps; ++step) replay_step(std::uniform_int_distribution(64, 1024)(random));
    };
    replay_step(1024);
    ragged_steps(20);

    const std::int64_t faults_before = page_faults();
    ragged_steps(20);
    const std::int64_t faults = page_faults() - faults_before;

    const Usage usage = cpu_usage();
    RecordProperty(without_huge_pages != 0 ? "small_pages" : "huge_pages",
                   testing::PrintToString(std::tuple(faults, usage.held_bytes, usage.peak_live_bytes)));
    // The steps touch five million pages. The few that are allowed are for malloc, and the kernel's whims.
    EXPECT_LE(faults, 64);
    EXPECT_EQ(usage.live_bytes, 0);
    // A heap cannot move the part of a 2 MiB granule that is left beside a live block: half of one on
    // average, for each of the 32 large blocks that are live at the peak.
    const std::int64_t bound = usage.peak_live_bytes + 32 * kMiB;
    EXPECT_LE(usage.held_bytes, bound);
    EXPECT_LE(process_bytes().resident - resident_before, bound);
  }
  release_cached_memory();
  EXPECT_EQ(cpu_usage().held_bytes, 0);
}

TEST_F(CpuAllocator, BlocksKeepTheirContentWhileOtherThreadsAllocateAndTrim) {
  std::vector<std::jthread> threads;
  for (unsigned seed = 1; seed <= 3; ++seed) {
    threads.emplace_back([seed] {
      std::minstd_rand random(seed);
      std::vector<std::unique_ptr<Block>> blocks(20);
      for (int i = 0; i < 3000; ++i) {
        blocks[random() % blocks.size()] = std::make_unique<Block>(1 + random() % (2 << random() % 23));
        if (i % 1000 == 999) release_cached_memory();
      }
    });
  }
  threads.clear();
  EXPECT_EQ(cpu_usage().live_bytes, 0);
}

TEST_F(CpuAllocatorPages, ALimitIsAnOutOfMemoryErrorAndWhatFitsStillWorks) {
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    release_cached_memory();
    const ProcessBytes now = process_bytes();
    rlimit before{};
    ::getrlimit(resource, &before);
    const rlimit tight{
        .rlim_cur = static_cast<rlim_t>((resource == RLIMIT_AS ? now.addresses : now.data) + 50 * kMiB),
        .rlim_max = before.rlim_max};
    ASSERT_EQ(::setrlimit(resource, &tight), 0);
    EXPECT_NO_THROW(Block(30 * kMiB));
    EXPECT_THROW(Block(200 * kMiB), c10::OutOfMemoryError);
    EXPECT_THROW(zeroed_allocator().allocate(200 * kMiB), c10::OutOfMemoryError);
    EXPECT_NO_THROW(Block(30 * kMiB));
    EXPECT_NO_THROW(Block(40 * kMiB));
    ::setrlimit(resource, &before);
  }
  EXPECT_THROW(c10::GetCPUAllocator()->allocate(-1), c10::OutOfMemoryError);
}

TEST_F(CpuAllocatorPages, StateIsZeroCountedAndTakesNoMemoryUntilWritten) {
  {
    const Block dirty(8 * kMiB);
  }
  const std::int64_t resident_before = process_bytes().resident;
  c10::DataPtr state = zeroed_allocator().allocate(64 * kMiB);

  EXPECT_LT(process_bytes().resident, resident_before);
  EXPECT_NEAR(cpu_usage().live_bytes, 64 * kMiB, kPage);
  EXPECT_EQ(cpu_usage().held_bytes, cpu_usage().live_bytes);
  for (std::int64_t i = 0; i < 64 * kMiB; i += kPage) ASSERT_EQ(static_cast<const char*>(state.get())[i], 0);
  state.clear();
  EXPECT_EQ(cpu_usage().held_bytes, 0);
}

TEST_F(CpuAllocator, TakesBackBlocksFromBeforeItWasInstalled) {
  c10::GetCPUAllocator()->raw_deallocate(c10::GetDefaultCPUAllocator()->raw_allocate(1000));
  EXPECT_EQ(c10::GetCPUAllocator()->allocate(0).get(), nullptr);
  EXPECT_EQ(cpu_usage().live_bytes, 0);
}

}  // namespace
}  // namespace shardrun::memory
