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
  /// Also the weights, single or sharded: safetensors, or else PyTorch's. Having neither is an error.
  bool weights = false;
};

/// The folder itself, or a snapshot in the standard cache, downloading what it lacks. Many processes
/// may call it at once. Throws InputError.
std::filesystem::path fetch(const Request& request, const Progress& progress);

/// Whether the folder or repository has a file, without downloading it. Where the hub gives no answer,
/// the cache decides; fetch() is what reports a bad name or a network that is down.
bool has_file(const Request& request, const std::string& name);

}  // namespace shardrun::hub
