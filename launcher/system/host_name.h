#pragma once

#include <array>
#include <string>

#include <unistd.h>

namespace shardrun::launcher {

inline std::string host_name() {
  std::array<char, 256> name{};
  return ::gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
}

}  // namespace shardrun::launcher
