#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include <ATen/core/Tensor.h>

namespace shardrun::offload {

struct Range {
  std::int64_t begin = 0;
  std::int64_t numel = 0;

  std::int64_t end() const { return begin + numel; }
  bool overlaps(Range other) const { return begin < other.end() && other.begin < end(); }
  bool contains(Range other) const { return begin <= other.begin && other.end() <= end(); }
};

/// Roughly how much an array on disk may buffer for prefetches, and for writes under way.
inline constexpr std::int64_t kHintBytes = 16 << 20;
inline constexpr std::int64_t kWriteBytes = 8 << 20;

/// One rank's flat array of one kind of state, on a device, in host memory or on disk. It starts as zeros.
/// Ranges may overlap in any way, and a load always sees the stores before it. It is thread-safe.
class StateArray {
 public:
  virtual ~StateArray() = default;

  /// The device of the tensors that load() and blank() return.
  virtual c10::Device device() const = 0;
  /// A hint that load(range) will follow. Does not block.
  virtual void prefetch(Range range) = 0;
  /// Returns the array's own memory, or a copy in a buffer. So changes count only once they are stored.
  virtual at::Tensor load(Range range) = 0;
  /// Like load(), but reads nothing, for a caller that will overwrite every element.
  virtual at::Tensor blank(Range range) { return load(range); }
  /// Takes back a tensor from load() or blank(), which the caller must not change again. A write
  /// may finish later; its failure is thrown by a later call. A copy from a GPU into the tensor must
  /// have finished.
  virtual void store(Range range, const at::Tensor& values) = 0;
  /// A hint that the range's values are no longer needed. They may stay, or become zeros.
  virtual void discard(Range /*range*/) {}
  /// Waits for the writes under way.
  virtual void flush() {}
};

class Pinner;

/// Makes an array in the memory of `device`. Give a `pinner` for host memory that a GPU will copy to and
/// from.
std::unique_ptr<StateArray> in_memory(std::int64_t numel, at::ScalarType dtype, c10::Device device,
                                      Pinner* pinner = nullptr);

/// Makes an array in a nameless file in `folder`, which is created if need be. Too little space is an
/// InputError. Besides the tensors that the caller holds, it buffers two prefetches (or more, within
/// kHintBytes), and one store plus kWriteBytes. `pinned` needs a GPU.
std::unique_ptr<StateArray> on_disk(std::int64_t numel, at::ScalarType dtype,
                                    const std::filesystem::path& folder, bool pinned);

}  // namespace shardrun::offload
