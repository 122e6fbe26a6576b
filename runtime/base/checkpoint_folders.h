#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

/// The names of checkpoints, for code that must find them without being able to read them.
namespace shardrun {

/// "checkpoint-STEP".
std::string checkpoint_name(std::int64_t step);

/// The names in a folder, or none if it does not exist. Throws InputError if it cannot be listed, since
/// taking it for empty would start a run afresh.
std::vector<std::string> names_in(const std::filesystem::path& folder);

/// By their steps, the entries of a folder that are named as checkpoints, whoever wrote them. Throws as
/// names_in does.
std::map<std::int64_t, std::filesystem::path> checkpoints_in(const std::filesystem::path& folder);

}  // namespace shardrun
