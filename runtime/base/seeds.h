#pragma once

#include <cstdint>
#include <string_view>

namespace shardrun {

/// SplitMix64's finaliser: a bijection in which every output bit depends on every input bit.
constexpr std::uint64_t mix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// The seed of one purpose, such as derive_seed(seed, "dropout", step, micro_batch).
/// Resumed runs depend on these values, so they must never change.
template <typename... Counters>
constexpr std::uint64_t derive_seed(std::uint64_t seed, std::string_view purpose, Counters... counters) {
  seed = mix(seed);
  for (const char c : purpose) seed = mix(seed ^ static_cast<unsigned char>(c));
  ((seed = mix(seed ^ static_cast<std::uint64_t>(counters))), ...);
  return seed;
}

}  // namespace shardrun
