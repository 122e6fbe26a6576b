#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardrun::worker {

struct Gpu {
  std::string name;
  /// "9.0"
  std::string capability;
  std::int64_t memory_bytes = 0;
};

/// A version is empty where the thing is absent.
struct Gpus {
  /// CUDA and NCCL as compiled against.
  std::string cuda_version;
  std::string nccl_version;
  /// The newest CUDA that the driver supports.
  std::string driver_version;
  std::vector<Gpu> devices;
  /// Set when there are no devices.
  std::string why_none;
};

Gpus survey_gpus();

}  // namespace shardrun::worker
