#pragma once

#include <cstdint>

namespace c10 {
struct Allocator;
}

namespace shardrun::memory {

/// Makes LibTorch's CPU tensors reuse memory, so that a steady step makes no page faults. Call it
/// once, early; tensors from before it stay valid.
void install_cpu_allocator();

/// Returns what is cached and unused to the system. Call it when set-up is over, since the cache
/// otherwise stays as large as set-up's peak.
void release_cached_memory();

/// Returns the allocator for long-lived state. Each block is a mapping of its own that reads as zeros, and
/// takes memory only once it is written. It counts in Usage.
c10::Allocator& zeroed_allocator();

struct Usage {
  /// In live tensors.
  std::int64_t live_bytes = 0;
  std::int64_t peak_live_bytes = 0;
  /// Live or cached.
  std::int64_t held_bytes = 0;
};

Usage cpu_usage();

}  // namespace shardrun::memory
