#include "runtime/offload/pinning.h"

namespace shardrun::offload {

bool can_pin() { return false; }

std::shared_ptr<void> pin(void* /*data*/, std::size_t /*bytes*/) { return nullptr; }

}  // namespace shardrun::offload
