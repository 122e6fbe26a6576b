#pragma once

#include <string>

#include "runtime/base/key_value_store.h"
#include "runtime/comm/group_options.h"
#include "runtime/comm/link.h"

namespace shardrun::comm {

/// Links through shared memory, for ranks on one host. Every rank calls it.
Links connect_shm(KeyValueStore& store, const std::string& prefix, const GroupOptions& options);

}  // namespace shardrun::comm
