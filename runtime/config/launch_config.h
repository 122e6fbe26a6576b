#pragma once

namespace shardrun::config {

enum class DeviceChoice { kAuto, kCpu, kCuda };
enum class Transport { kAuto, kNccl, kGloo, kShm };

struct LaunchConfig {
  /// 0: one worker per visible GPU, or one on a host without any.
  int nproc_per_node = 0;
  DeviceChoice device = DeviceChoice::kAuto;
  Transport collectives = Transport::kAuto;
  int max_restarts = 3;
  double heartbeat_timeout_seconds = 10;
  double step_timeout_seconds = 300;
};

}  // namespace shardrun::config
