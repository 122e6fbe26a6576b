#pragma once

#include <cstdint>

namespace shardrun::memory {

/// Makes LibTorch's CPU tensors reuse memory, so that a steady step makes no page faults. Call it
/// once, early; tensors from before it stay valid.
void install_cpu_allocator();

/// Returns what is cached and unused to the system.
void release_cached_memory();

struct Usage {
  /// In live tensors.
  std::int64_t live_bytes = 0;
  std::int64_t peak_live_bytes = 0;
  /// Live or cached.
  std::int64_t held_bytes = 0;
};

Usage cpu_usage();

}  // namespace shardrun::memory
