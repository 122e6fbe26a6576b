#include "runtime/checkpoint/snapshot.h"

#include <algorithm>
#include <utility>

#include <sys/mman.h>

#include "runtime/base/error.h"

namespace shardrun::checkpoint {
namespace {

/// MADV_POPULATE_WRITE, which older C libraries do not define and older kernels refuse harmlessly.
constexpr int kPopulate = 23;

}  // namespace

void Snapshot::Unmap::operator()(float* data) const { ::munmap(data, bytes); }

Snapshot::Block Snapshot::allocate(std::int64_t numel) {
  // Mapped, so that each block returns to the system once written. Page faults are most of the cost of
  // a copy, hence faulting in one call. Huge pages are slower: in a virtual machine the free ones have
  // often gone back to the host.
  const std::size_t bytes = numel * sizeof(float);
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return {};
  ::madvise(data, bytes, kPopulate);
  return {static_cast<float*>(data), Unmap{bytes}};
}

Snapshot::Snapshot(std::vector<StateRange> ranges, StateReader live, std::int64_t block_numel)
    : ranges_(std::move(ranges)), live_(std::move(live)), block_numel_(block_numel), starts_{0} {
  for (const StateRange& range : ranges_) starts_.push_back(starts_.back() + range.numel);
  back_ = (starts_.back() + block_numel - 1) / block_numel;
  copies_.resize(back_);
}

std::int64_t Snapshot::numel_of(std::size_t block) const {
  return std::min<std::int64_t>(block_numel_, starts_.back() - block * block_numel_);
}

void Snapshot::fill(std::size_t block, float* out) const {
  const std::int64_t begin = block * block_numel_;
  const std::int64_t end = begin + numel_of(block);
  for (std::int64_t next = begin; next < end;) {
    const std::size_t index = std::ranges::upper_bound(starts_, next) - starts_.begin() - 1;
    StateRange part = ranges_[index];
    part.begin += next - starts_[index];
    part.numel = std::min(end, starts_[index + 1]) - next;
    live_(part, std::span(out + (next - begin), part.numel));
    next += part.numel;
  }
}

std::span<const float> Snapshot::next() {
  std::unique_lock lock(mutex_);
  if (front_ == copies_.size()) return {};
  const std::size_t block = front_++;
  Block written;
  if (block < back_) {
    writer_reads_live_ = true;
    lock.unlock();
    if (!current_) current_ = allocate(numel_of(block));
    if (!current_) throw Error("no memory is left for a buffer of {} bytes", numel_of(block) * sizeof(float));
    fill(block, current_.get());
    lock.lock();
    writer_reads_live_ = false;
    changed_.notify_all();
  } else {
    changed_.wait(lock, [&] { return copies_[block] || copy_failed_; });
    if (copy_failed_) throw Error("the state could not be copied");
    written = std::exchange(current_, std::move(copies_[block]));
  }
  lock.unlock();
  return std::span(current_.get(), numel_of(block));
}

void Snapshot::close() {
  current_.reset();
  const std::lock_guard lock(mutex_);
  closed_ = true;
  writer_reads_live_ = false;
  for (Block& copy : copies_) copy.reset();
  changed_.notify_all();
}

bool Snapshot::copy_last_live_block() {
  const std::size_t block = back_ - 1;
  Block copy = allocate(numel_of(block));
  std::unique_lock lock(mutex_);
  if (!copy || !needs_live_state()) return false;
  back_ = block;
  lock.unlock();
  try {
    fill(block, copy.get());
  } catch (...) {
    lock.lock();
    copy_failed_ = true;
    changed_.notify_all();
    throw;
  }
  lock.lock();
  if (!closed_) copies_[block] = std::move(copy);
  changed_.notify_all();
  return true;
}

std::int64_t Snapshot::release(const std::function<std::int64_t()>& spare_bytes) {
  std::int64_t copied = 0;
  std::unique_lock lock(mutex_);
  if (needs_live_state()) {
    lock.unlock();
    const std::int64_t spare = spare_bytes();
    while (back_ > 0) {
      const std::int64_t bytes = numel_of(back_ - 1) * sizeof(float);
      if (copied + bytes > spare || !copy_last_live_block()) break;
      copied += bytes;
    }
    lock.lock();
  }
  changed_.wait(lock, [&] { return !needs_live_state() && !writer_reads_live_; });
  return copied;
}

}  // namespace shardrun::checkpoint
