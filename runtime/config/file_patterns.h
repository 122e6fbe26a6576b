#pragma once

#include <filesystem>
#include <vector>

namespace shardrun::config {

/// The files that `pattern` names, sorted. Its parts may have *, ? and [...], and ** is any depth of folders.
/// A part that exists as it is written is no pattern. As in a shell, hidden names match only a leading dot.
std::vector<std::filesystem::path> matching_files(const std::filesystem::path& pattern);

}  // namespace shardrun::config
