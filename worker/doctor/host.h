#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardrun::worker {

struct NetworkInterface {
  std::string name;
  bool up = false;
  std::vector<std::string> addresses;
};

/// What cannot be found out is left empty.
struct Host {
  std::string name;
  std::string system;
  std::string processor;
  /// Those that this process may run on.
  int cores = 0;
  std::int64_t memory_bytes = 0;
  std::int64_t available_memory_bytes = 0;
  std::vector<NetworkInterface> interfaces;
  std::vector<std::string> infiniband_devices;
  /// NAME=value, for the environment variables that steer devices, threads and collectives.
  std::vector<std::string> settings;
};

Host survey_host();

}  // namespace shardrun::worker
