#pragma once

#include <filesystem>

namespace shardrun::protocol {

/// Where rank 0 leaves its prediction of memory: a worker that the kernel kills cannot report it.
inline std::filesystem::path memory_table_file(const std::filesystem::path& output_dir) {
  return output_dir / "logs" / "memory.txt";
}

}  // namespace shardrun::protocol
