#pragma once

#include <cstddef>
#include <memory>

namespace shardrun::offload {

/// Whether there is a GPU to pin host memory for.
bool can_pin();

/// Page-locks memory for as long as the result lives. Null if the driver refuses, which only makes
/// copies slower. ATen's pinned allocator would round a whole state array up to a power of two.
std::shared_ptr<void> pin(void* data, std::size_t bytes);

}  // namespace shardrun::offload
