#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "runtime/comm/backend_transport.h"
#include "runtime/comm/c10d_store.h"
#include "runtime/comm/nccl.h"

namespace shardrun::comm {

int nccl_device_count() { return c10::cuda::device_count(); }

std::unique_ptr<Transport> nccl_transport(KeyValueStore& store, const std::string& prefix,
                                          const GroupOptions& options, bool one_host) {
  const c10::cuda::CUDAGuard guard(options.device);
  const auto settings = c10d::ProcessGroupNCCL::Options::create();
  settings->timeout = options.timeout;
  auto backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(c10::make_intrusive<C10dStore>(store, prefix),
                                                             options.rank, options.world_size, settings);
  return backend_transport(std::move(backend), guard.current_device(),
                           one_host ? Summing::kAllToAll : Summing::kWidened, kDeviceStagingBytes);
}

}  // namespace shardrun::comm
