#pragma once

#include <memory>
#include <optional>
#include <string>

#include "runtime/base/key_value_store.h"
#include "runtime/comm/group_options.h"
#include "runtime/comm/transport.h"

namespace shardrun::comm {

/// The version of the NCCL that PyTorch uses, as 22809 for 2.28.9. Unset if there is none.
std::optional<int> nccl_version();

/// Blocks until every rank has called it. NCCL opens its connections at the first collectives.
std::unique_ptr<Transport> nccl_transport(KeyValueStore& store, const std::string& prefix,
                                          GroupOptions options, bool one_host);

}  // namespace shardrun::comm
