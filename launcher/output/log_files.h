#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace shardrun::launcher {

std::filesystem::path log_folder(const std::filesystem::path& output_dir);
std::filesystem::path log_file(const std::filesystem::path& log_folder, int rank);

/// The ranks that have a log, in ascending order.
std::vector<int> ranks_with_logs(const std::filesystem::path& log_folder);

/// The last `count` lines after byte `start`, within the last 2 kB; empty if the file cannot be read.
std::string last_lines(const std::filesystem::path& file, std::int64_t start, int count);

std::string last_lines(std::string text, int count);

}  // namespace shardrun::launcher
