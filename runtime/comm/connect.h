#pragma once

#include <memory>

#include "runtime/base/key_value_store.h"
#include "runtime/comm/collectives.h"

namespace shardrun::comm {

/// Blocks until every rank has called it. The store must outlive the group; it can serve several
/// groups, if all ranks connect them in the same order.
std::unique_ptr<Collectives> connect(KeyValueStore& store, const GroupOptions& options);

}  // namespace shardrun::comm
