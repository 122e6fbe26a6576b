#include "runtime/base/error.h"
#include "runtime/comm/nccl.h"

namespace shardrun::comm {

int nccl_device_count() { return 0; }

std::unique_ptr<Transport> nccl_transport(KeyValueStore& /*store*/, const std::string& /*prefix*/,
                                          const GroupOptions& /*options*/, bool /*one_host*/) {
  throw InputError("this build has no NCCL; build with SHARDRUN_FLAVOR=cuda");
}

}  // namespace shardrun::comm
