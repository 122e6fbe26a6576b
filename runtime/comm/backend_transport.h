#pragma once

#include <cstdint>
#include <memory>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/comm/transport.h"

namespace shardrun::comm {

/// How gradients are summed. Both ways add in fp32.
enum class Summing {
  /// Each slice goes to its owner in its own type, and is added there in rank order. Moves the fewest
  /// bytes where all ranks reach each other directly.
  kAllToAll,
  /// The backend's reduce-scatter, on values widened to fp32. It crosses a slow link between hosts once,
  /// and not once for each pair of ranks. The order of addition is the backend's.
  kWidened,
};

/// Over a LibTorch backend's own collectives. It keeps two buffers of `staging_bytes` on `device`, so
/// all calls must be made on one stream.
std::unique_ptr<Transport> backend_transport(c10::intrusive_ptr<c10d::Backend> backend, c10::Device device,
                                             Summing summing, std::int64_t staging_bytes);

}  // namespace shardrun::comm
