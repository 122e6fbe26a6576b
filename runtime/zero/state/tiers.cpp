#include "runtime/zero/state/tiers.h"

namespace shardrun::zero {

Tiers tiers_for(const config::EngineConfig& config) {
  using config::Offload;
  const config::ZeroConfig& zero = config.zero;
  const bool fp32 = config.precision == config::Precision::kFp32;
  const bool offloaded = zero.offload_optimizer != Offload::kNone;

  Tiers tiers{.moments = zero.offload_optimizer};
  if (zero.stage >= 2) tiers.gradient = zero.offload_optimizer;
  if (zero.stage < 3) {
    if (offloaded || !fp32) tiers.master = zero.offload_optimizer;
    return tiers;
  }
  // With the optimizer on the device, the masters are the only parameters that there are to offload.
  tiers.master = offloaded ? zero.offload_optimizer : zero.offload_param;
  if (offloaded && !(fp32 && zero.offload_param == zero.offload_optimizer))
    tiers.compute = zero.offload_param;
  return tiers;
}

}  // namespace shardrun::zero
