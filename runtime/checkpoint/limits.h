#pragma once

#include <cstddef>
#include <cstdint>

/// Input past these is refused. docs/data.md states them.
namespace shardrun::checkpoint {

/// The size of a manifest or an attachment. A manifest takes 200 bytes for each rank and unit.
inline constexpr std::size_t kMaxWholeFileBytes = std::size_t{1} << 31;
/// Keeps sums, and products with an element's size, from overflowing.
inline constexpr std::int64_t kMaxNumel = std::int64_t{1} << 56;

}  // namespace shardrun::checkpoint
