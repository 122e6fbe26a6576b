#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <span>
#include <utility>

namespace shardrun::memory {

/// The unit in which a heap gets, moves and returns memory: one huge page.
inline constexpr std::size_t kGranuleBytes = std::size_t{2} << 20;

/// Best-fit, coalescing allocation that does not grow while a whole granule lies unused. When no free
/// extent is long enough, free granules are moved side by side with mremap, which keeps their pages.
/// So the heap holds its peak of live bytes, plus the parts of granules between live blocks.
/// Not thread-safe, and never unmaps a live block.
class Heap {
 public:
  /// Blocks start and end on multiples of `alignment`.
  explicit Heap(std::size_t alignment) : alignment_(alignment) {}

  /// Returns at least `bytes`, or nothing if the system refuses. It takes `donor`'s free granules before it
  /// asks the system for new ones.
  std::span<std::byte> allocate(std::size_t bytes, Heap& donor);
  void free(std::byte* block, std::size_t bytes);
  /// Unmaps the free granules and the reserved addresses.
  void trim();

  std::size_t held_bytes() const { return held_bytes_; }

 private:
  /// The start of the shortest free extent of at least `bytes`, which is made if need be; or null.
  std::byte* find(std::size_t bytes, Heap& donor);
  void insert(std::byte* begin, std::size_t bytes);
  /// Removes [begin, begin + bytes) from the free extent that contains it.
  void carve(std::byte* begin, std::size_t bytes);
  /// Removes a granule from the shortest extent that has one, unless it ends at `spared_end`.
  std::byte* take_granule(const std::byte* spared_end);
  std::size_t free_bytes_at_top() const;
  bool grow(std::size_t bytes, Heap& donor);
  bool reserve(std::size_t bytes);
  void drop_reservation();
  void raise_top(std::size_t bytes);

  std::size_t alignment_;
  std::map<std::byte*, std::size_t> free_by_address_;
  std::set<std::pair<std::size_t, std::byte*>> free_by_size_;
  /// [top_, limit_) is reserved, and has no memory behind it yet.
  std::byte* top_ = nullptr;
  std::byte* limit_ = nullptr;
  std::size_t held_bytes_ = 0;
};

inline std::size_t round_up(std::size_t bytes, std::size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace shardrun::memory
