#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "runtime/base/progress.h"

namespace shardrun::hub {

struct Request {
  /// A folder, or a hub id.
  std::string name_or_path;
  std::string revision = "main";
  /// Empty: from the environment, as huggingface_hub does.
  std::string cache_dir;
  /// Fetched where the repository has them.
  std::vector<std::string> files;
  /// Also the safetensors weights, single or sharded. A repository without any is an error.
  bool weights = false;
};

/// The folder itself, or a snapshot in the standard cache, downloading what it lacks. Many processes
/// may call it at once. Throws InputError.
std::filesystem::path fetch(const Request& request, const Progress& progress);

}  // namespace shardrun::hub
