#pragma once

#include <deque>
#include <functional>
#include <optional>

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include "runtime/comm/stream_event.h"
#include "runtime/offload/state_array.h"

namespace shardrun::zero {

/// Brings ranges of state arrays to the device that works on them, and back. Where the array is
/// already there, nothing is copied.
///
/// Copies run on a stream of their own, which first waits for all that the current stream holds. So
/// they never overtake a kernel that uses the same memory, freed memory included.
class Staging {
 public:
  explicit Staging(c10::Device compute_device);

  /// Returns the range's content on `device`, ready for the current stream or, on the host, at once.
  at::Tensor fetch(offload::StateArray& array, offload::Range range, c10::Device device);
  /// Like fetch(), but reads nothing, for a caller that will overwrite every element.
  at::Tensor blank(offload::StateArray& array, offload::Range range, at::ScalarType dtype,
                   c10::Device device);
  /// Stores a tensor from fetch() or blank(). The array may not see it until drain().
  void put_back(offload::StateArray& array, offload::Range range, const at::Tensor& values);
  void drain();
  /// Blocks until no copy is under way, so that the memory at either end may be freed.
  void finish_copies();

  /// Runs `work` with the copy stream as the current one, and returns an event for its end. On a CPU it just
  /// runs `work`.
  comm::StreamEvent on_copy_stream(const std::function<void()>& work);

 private:
  struct Return {
    offload::StateArray* array;
    offload::Range range;
    at::Tensor source;
    at::Tensor destination;
    comm::StreamEvent copied;
  };

  void finish_oldest();
  at::Tensor buffer(std::int64_t numel, at::ScalarType dtype, c10::Device device) const;

  std::optional<c10::Stream> stream_;
  std::deque<Return> returning_;
};

}  // namespace shardrun::zero
