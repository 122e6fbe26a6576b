#include "runtime/memory/cpu_allocator.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <mutex>
#include <unordered_map>

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <fmt/format.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>

#include "runtime/base/text.h"
#include "runtime/memory/heap.h"

namespace shardrun::memory {
namespace {

constexpr std::size_t kLineBytes = 64;
constexpr std::size_t kPageBytes = 4096;
constexpr std::size_t kLargeBytes = std::size_t{128} << 10;
constexpr std::size_t kMaxBytes = std::numeric_limits<std::int64_t>::max();

/// Small blocks have a heap of their own, where one that lives long cannot pin a granule of large ones.
enum class Source { kSmallHeap, kLargeHeap, kOwnMapping };

/// AddressSanitizer guards only the blocks that come from malloc.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kUseMalloc = true;
#else
constexpr bool kUseMalloc = false;
#endif

class Pool {
 public:
  /// Never destroyed: tensors are freed after main returns.
  static Pool& instance() {
    static Pool& pool = *new Pool;
    return pool;
  }

  void* allocate(std::size_t bytes, Source source) {
    const std::lock_guard lock(mutex_);
    if (bytes > kMaxBytes) refuse(kMaxBytes);
    std::span<std::byte> block = obtain(bytes, source);
    if (block.empty()) {
      trim_heaps();
      block = obtain(bytes, source);
    }
    if (block.empty()) refuse(bytes);
    live_.emplace(block.data(), Block{.bytes = block.size(), .source = source});
    live_bytes_ += block.size();
    peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_);
    return block.data();
  }

  void free(void* data) {
    const std::lock_guard lock(mutex_);
    const auto entry = live_.extract(data);
    // oneDNN frees through whichever allocator is current, even what it got from LibTorch's own.
    if (entry.empty()) return c10::free_cpu(data);
    const auto [bytes, source] = entry.mapped();
    live_bytes_ -= bytes;
    if (kUseMalloc) return std::free(data);
    if (source == Source::kOwnMapping) {
      ::munmap(data, bytes);
      mapped_bytes_ -= bytes;
    } else {
      (source == Source::kSmallHeap ? small_ : large_).free(static_cast<std::byte*>(data), bytes);
    }
  }

  void trim() {
    const std::lock_guard lock(mutex_);
    trim_heaps();
  }

  Usage usage() {
    const std::lock_guard lock(mutex_);
    return {
        .live_bytes = static_cast<std::int64_t>(live_bytes_),
        .peak_live_bytes = static_cast<std::int64_t>(peak_live_bytes_),
        .held_bytes = static_cast<std::int64_t>(small_.held_bytes() + large_.held_bytes() + mapped_bytes_)};
  }

 private:
  struct Block {
    std::size_t bytes;
    Source source;
  };

  Pool() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    ::pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  std::span<std::byte> obtain(std::size_t bytes, Source source) {
    if (kUseMalloc) {
      void* data = ::memalign(source == Source::kSmallHeap ? kLineBytes : kPageBytes, bytes);
      if (data == nullptr) return {};
      if (source == Source::kOwnMapping) std::memset(data, 0, bytes);
      return {static_cast<std::byte*>(data), bytes};
    }
    if (source == Source::kSmallHeap) return small_.allocate(bytes, large_);
    if (source == Source::kLargeHeap) return large_.allocate(bytes, small_);
    // Cached pages are not zero, so they cannot serve here; they must not lie idle beside new ones.
    trim_heaps();
    bytes = round_up(bytes + kLineBytes, kPageBytes);
    void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return {};
    ::madvise(data, bytes, MADV_HUGEPAGE);
    mapped_bytes_ += bytes;
    return {static_cast<std::byte*>(data), bytes};
  }

  void trim_heaps() {
    small_.trim();
    large_.trim();
  }

  [[noreturn]] void refuse(std::size_t bytes) const {
    C10_THROW_ERROR(OutOfMemoryError,
                    fmt::format("out of host memory: the system refused {} more, with {} in tensors already",
                                format_bytes(bytes), format_bytes(live_bytes_)));
  }

  std::mutex mutex_;
  Heap small_{kLineBytes};
  Heap large_{kPageBytes};
  std::unordered_map<void*, Block> live_;
  std::size_t live_bytes_ = 0;
  std::size_t peak_live_bytes_ = 0;
  std::size_t mapped_bytes_ = 0;
};

void free_block(void* data) { Pool::instance().free(data); }

class PoolAllocator final : public c10::Allocator {
 public:
  explicit PoolAllocator(bool zeroed) : zeroed_(zeroed) {}

  c10::DataPtr allocate(std::size_t bytes) override {
    const Source heap = bytes < kLargeBytes ? Source::kSmallHeap : Source::kLargeHeap;
    void* data =
        bytes == 0 ? nullptr : Pool::instance().allocate(bytes, zeroed_ ? Source::kOwnMapping : heap);
    return {data, data, &free_block, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  bool zeroed_;
};

}  // namespace

void install_cpu_allocator() {
  static auto* const allocator = new PoolAllocator(false);
  c10::SetCPUAllocator(allocator, 1);
  // MKL and oneDNN take scratch space from malloc, which by default unmaps large blocks at once.
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);
  ::mallopt(M_TRIM_THRESHOLD, 128 << 20);
}

void release_cached_memory() {
  Pool::instance().trim();
  ::malloc_trim(0);
}

c10::Allocator& zeroed_allocator() {
  static auto* const allocator = new PoolAllocator(true);
  return *allocator;
}

Usage cpu_usage() { return Pool::instance().usage(); }

}  // namespace shardrun::memory
