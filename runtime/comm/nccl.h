#pragma once

#include <memory>
#include <string>

#include "runtime/base/key_value_store.h"
#include "runtime/comm/group_options.h"
#include "runtime/comm/transport.h"

namespace shardrun::comm {

/// The GPUs that NCCL could use: none in the CPU flavour.
int nccl_device_count();

/// Every rank calls it. NCCL itself connects at the first collective.
std::unique_ptr<Transport> nccl_transport(KeyValueStore& store, const std::string& prefix,
                                          const GroupOptions& options, bool one_host);

}  // namespace shardrun::comm
