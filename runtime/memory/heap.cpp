#include "runtime/memory/heap.h"

#include <algorithm>
#include <cstdint>
#include <iterator>

#include <sys/mman.h>

namespace shardrun::memory {
namespace {

// Addresses are reserved in pieces, because `ulimit -v` counts them.
constexpr std::size_t kReservationBytes = 32 * kGranuleBytes;

std::size_t bytes_to_boundary(const std::byte* address) {
  const auto value = reinterpret_cast<std::uintptr_t>(address);
  return round_up(value, kGranuleBytes) - value;
}

/// One granule at a time, because most kernels cannot move a range that spans several mappings.
bool move_granule(std::byte* from, std::byte* to) {
  return ::mremap(from, kGranuleBytes, kGranuleBytes, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED;
}

}  // namespace

std::span<std::byte> Heap::allocate(std::size_t bytes, Heap& donor) {
  bytes = round_up(bytes, alignment_);
  std::byte* block = find(bytes, donor);
  if (block != nullptr && bytes_to_boundary(block + bytes) == 0) {
    // A block that ends with its granule is padded, since a library's vector loads may overshoot into
    // unmapped memory. If every block were padded, three would no longer fit the hole left by one thrice as
    // large.
    bytes += alignment_;
    block = find(bytes, donor);
  }
  if (block == nullptr) return {};
  carve(block, bytes);
  return {block, bytes};
}

void Heap::free(std::byte* block, std::size_t bytes) {
  auto next = free_by_address_.lower_bound(block);
  if (next != free_by_address_.end() && next->first == block + bytes) {
    bytes += next->second;
    free_by_size_.erase({next->second, next->first});
    next = free_by_address_.erase(next);
  }
  if (next != free_by_address_.begin()) {
    const auto [previous, previous_bytes] = *std::prev(next);
    if (previous + previous_bytes == block) {
      block = previous;
      bytes += previous_bytes;
      free_by_size_.erase({previous_bytes, previous});
    }
  }
  insert(block, bytes);
}

void Heap::trim() {
  while (std::byte* granule = take_granule(nullptr)) ::munmap(granule, kGranuleBytes);
  drop_reservation();
}

std::byte* Heap::find(std::size_t bytes, Heap& donor) {
  const auto fit = free_by_size_.lower_bound({bytes, nullptr});
  if (fit != free_by_size_.end()) return fit->second;
  // With room for padding, so that it does not take a second reservation.
  return grow(bytes + alignment_, donor) ? top_ - free_bytes_at_top() : nullptr;
}

void Heap::insert(std::byte* begin, std::size_t bytes) {
  if (bytes == 0) return;
  free_by_address_.insert_or_assign(begin, bytes);
  free_by_size_.emplace(bytes, begin);
}

void Heap::carve(std::byte* begin, std::size_t bytes) {
  const auto extent = std::prev(free_by_address_.upper_bound(begin));
  const auto [first, length] = *extent;
  free_by_size_.erase({length, first});
  free_by_address_.erase(extent);
  insert(first, begin - first);
  insert(begin + bytes, first + length - (begin + bytes));
}

std::byte* Heap::take_granule(const std::byte* spared_end) {
  for (auto it = free_by_size_.lower_bound({kGranuleBytes, nullptr}); it != free_by_size_.end(); ++it) {
    const auto [length, first] = *it;
    const std::size_t skipped = bytes_to_boundary(first);
    if (first + length == spared_end || skipped + kGranuleBytes > length) continue;
    carve(first + skipped, kGranuleBytes);
    held_bytes_ -= kGranuleBytes;
    return first + skipped;
  }
  return nullptr;
}

std::size_t Heap::free_bytes_at_top() const {
  const auto after = free_by_address_.lower_bound(top_);
  if (after == free_by_address_.begin()) return 0;
  const auto [first, length] = *std::prev(after);
  return first + length == top_ ? length : 0;
}

bool Heap::grow(std::size_t bytes, Heap& donor) {
  if (free_bytes_at_top() + (limit_ - top_) < bytes && !reserve(round_up(bytes, kGranuleBytes))) return false;

  // The extent at the top lengthens first by granules that already have pages, and then by new ones.
  while (free_bytes_at_top() < bytes) {
    std::byte* granule = take_granule(top_);
    if (granule == nullptr) granule = donor.take_granule(nullptr);
    if (granule == nullptr) break;
    if (move_granule(granule, top_)) {
      raise_top(kGranuleBytes);
    } else {
      ::munmap(granule, kGranuleBytes);
    }
  }
  if (free_bytes_at_top() >= bytes) return true;

  const std::size_t missing = round_up(bytes - free_bytes_at_top(), kGranuleBytes);
  if (::mprotect(top_, missing, PROT_READ | PROT_WRITE) != 0) return false;
  raise_top(missing);
  return true;
}

bool Heap::reserve(std::size_t bytes) {
  drop_reservation();
  for (const std::size_t length : {std::max(bytes, kReservationBytes), bytes}) {
    void* mapped = ::mmap(nullptr, length + kGranuleBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) continue;
    auto* begin = static_cast<std::byte*>(mapped);
    const std::size_t skipped = bytes_to_boundary(begin);
    top_ = begin + skipped;
    limit_ = top_ + length;
    if (skipped > 0) ::munmap(begin, skipped);
    ::munmap(limit_, kGranuleBytes - skipped);
    ::madvise(top_, length, MADV_HUGEPAGE);
    return true;
  }
  return false;
}

void Heap::drop_reservation() {
  if (limit_ != top_) ::munmap(top_, limit_ - top_);
  top_ = limit_ = nullptr;
}

void Heap::raise_top(std::size_t bytes) {
  free(top_, bytes);
  top_ += bytes;
  held_bytes_ += bytes;
}

}  // namespace shardrun::memory
