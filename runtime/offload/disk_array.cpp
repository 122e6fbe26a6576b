#include <algorithm>
#include <chrono>
#include <deque>
#include <mutex>

#include <ATen/ops/empty.h>

#include "runtime/base/serial_queue.h"
#include "runtime/offload/bounds.h"
#include "runtime/offload/scratch_file.h"
#include "runtime/offload/state_array.h"

namespace shardrun::offload {
namespace {

std::span<std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

/// One thread does the transfers in the order they were asked for, so a read sees the stores before
/// it. Only a read that was started ahead of a store can be stale, and the store discards it.
class DiskArray final : public StateArray {
 public:
  DiskArray(std::int64_t numel, at::ScalarType dtype, const std::filesystem::path& folder, bool pinned)
      : numel_(numel),
        dtype_(dtype),
        element_bytes_(static_cast<std::int64_t>(c10::elementSize(dtype))),
        pinned_(pinned),
        file_(folder, numel * element_bytes_) {}

  c10::Device device() const override { return c10::kCPU; }

  void prefetch(Range range) override {
    check_range(range, numel_);
    const std::lock_guard lock(mutex_);
    if (range.numel == 0 || find_hint(range) != hints_.end()) return;
    while (hints_.size() >= 2 && total_bytes(hints_) + buffer_bytes(range) > kHintBytes) hints_.pop_front();
    hints_.push_back(start_read(range));
  }

  at::Tensor load(Range range) override {
    check_range(range, numel_);
    const Transfer read = take_read(range);
    read.done.get();
    return read.buffer->narrow(0, range.begin - read.range.begin, range.numel);
  }

  at::Tensor blank(Range range) override {
    check_range(range, numel_);
    return new_buffer(range);
  }

  void store(Range range, const at::Tensor& values) override {
    check_range(range, numel_);
    check_values(values, range, dtype_, device());
    if (range.numel == 0) return;
    finish_writes(kWriteBytes);
    const std::lock_guard lock(mutex_);
    std::erase_if(hints_, [&](const Transfer& hint) { return hint.range.overlaps(range); });
    const auto write = [this, range, values] { file_.write(range.begin * element_bytes_, bytes_of(values)); };
    writes_.push_back({.range = range, .done = queue_.submit(write)});
  }

  void flush() override { finish_writes(0); }

 private:
  struct Transfer {
    Range range;
    std::shared_future<void> done;
    /// For a read. The queue's reference is weak, so a discarded hint frees its buffer and is skipped.
    std::shared_ptr<at::Tensor> buffer;
  };

  std::int64_t buffer_bytes(Range range) const { return range.numel * element_bytes_ + kBlockBytes; }

  std::int64_t total_bytes(const std::deque<Transfer>& transfers) const {
    std::int64_t total = 0;
    for (const Transfer& transfer : transfers) total += buffer_bytes(transfer.range);
    return total;
  }

  /// The buffer has the same offset within a block as the range has in the file, so direct I/O needs no copy.
  /// Reusing buffers is left to the allocators, since the pinned one waits for a GPU's copies in flight.
  at::Tensor new_buffer(Range range) const {
    const at::Tensor buffer =
        at::empty({buffer_bytes(range) / element_bytes_}, at::TensorOptions(dtype_).pinned_memory(pinned_));
    const auto phase =
        static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(buffer.data_ptr()) % kBlockBytes);
    const std::int64_t skipped = (range.begin * element_bytes_ + kBlockBytes - phase) % kBlockBytes;
    return buffer.narrow(0, skipped / element_bytes_, range.numel);
  }

  std::deque<Transfer>::iterator find_hint(Range range) {
    return std::ranges::find_if(hints_, [&](const Transfer& hint) { return hint.range.contains(range); });
  }

  Transfer start_read(Range range) {
    auto buffer = std::make_shared<at::Tensor>(new_buffer(range));
    const auto read = [this, range, wanted = std::weak_ptr(buffer)] {
      if (const auto out = wanted.lock()) file_.read(range.begin * element_bytes_, bytes_of(*out));
    };
    return {.range = range, .done = queue_.submit(read), .buffer = std::move(buffer)};
  }

  Transfer take_read(Range range) {
    const std::lock_guard lock(mutex_);
    const auto hint = find_hint(range);
    if (hint == hints_.end()) return start_read(range);
    Transfer read = std::move(*hint);
    hints_.erase(hint);
    return read;
  }

  /// Waits until the writes under way hold at most `bytes`. A failed one stays listed, and throws again.
  void finish_writes(std::int64_t bytes) {
    std::unique_lock lock(mutex_);
    while (!writes_.empty()) {
      const std::shared_future<void> oldest = writes_.front().done;
      if (oldest.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
        oldest.get();
        writes_.pop_front();
        continue;
      }
      if (total_bytes(writes_) <= bytes) return;
      lock.unlock();
      oldest.wait();
      lock.lock();
    }
  }

  const std::int64_t numel_;
  const at::ScalarType dtype_;
  const std::int64_t element_bytes_;
  const bool pinned_;
  const ScratchFile file_;

  std::mutex mutex_;
  std::deque<Transfer> hints_;
  std::deque<Transfer> writes_;
  SerialQueue queue_;
};

}  // namespace

std::unique_ptr<StateArray> on_disk(std::int64_t numel, at::ScalarType dtype,
                                    const std::filesystem::path& folder, bool pinned) {
  return std::make_unique<DiskArray>(numel, dtype, folder, pinned);
}

}  // namespace shardrun::offload
