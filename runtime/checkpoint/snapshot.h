#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "runtime/base/state.h"

namespace shardrun::checkpoint {

/// The state as it was at one moment, for a writer that runs beside training.
///
/// The ranges are taken as one stream, in blocks. The writer reads blocks from the front, straight from
/// the live state. When training must change that state, it copies blocks from the back until the two meet.
class Snapshot {
 public:
  /// `live` must be safe from two threads at once.
  Snapshot(std::vector<StateRange> ranges, StateReader live, std::int64_t block_numel);

  const std::vector<StateRange>& ranges() const { return ranges_; }

  /// The writer's next block, valid until its next call; empty at the end.
  std::span<const float> next();
  /// The writer's last call, whether or not it got to the end. Frees all memory.
  void close();

  /// Returns once nothing will read the live state again, with the bytes copied. It copies no more than
  /// `spare_bytes` gives, and waits for the writer to take the rest.
  std::int64_t release(const std::function<std::int64_t()>& spare_bytes);

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(float* data) const;
  };
  using Block = std::unique_ptr<float, Unmap>;

  static Block allocate(std::int64_t numel);
  std::int64_t numel_of(std::size_t block) const;
  void fill(std::size_t block, float* out) const;
  bool needs_live_state() const { return !closed_ && front_ < back_; }
  /// Returns false when no memory was to be had, or the writer got there first.
  bool copy_last_live_block();

  const std::vector<StateRange> ranges_;
  const StateReader live_;
  const std::int64_t block_numel_;
  /// Where each range starts in the stream, and then its length.
  std::vector<std::int64_t> starts_;
  /// The writer's own.
  Block current_;

  std::mutex mutex_;
  std::condition_variable changed_;
  /// Blocks [front_, back_) are only in the live state. The releasing thread alone moves back_.
  std::size_t front_ = 0;
  std::size_t back_ = 0;
  std::vector<Block> copies_;
  bool writer_reads_live_ = false;
  bool copy_failed_ = false;
  bool closed_ = false;
};

}  // namespace shardrun::checkpoint
