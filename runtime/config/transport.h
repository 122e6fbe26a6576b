#pragma once

namespace shardrun::config {

enum class Transport { kAuto, kNccl, kGloo, kShm };

}  // namespace shardrun::config
