#include "runtime/base/error.h"
#include "runtime/ops/backend.h"

namespace shardrun::ops {

const Backend& cuda_backend() {
  throw InputError(
      "this build of shardrun has no CUDA kernels; build it with SHARDRUN_FLAVOR=cuda, or train on the CPU");
}

}  // namespace shardrun::ops
