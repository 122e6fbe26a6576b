#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace shardrun::hub {

/// What the environment says, under the names that huggingface_hub reads.
struct Settings {
  /// Without a slash at the end.
  std::string endpoint;
  std::filesystem::path cache;
  /// Empty for none. It never goes into a message.
  std::string token;
  bool offline = false;
  bool datasets_offline = false;
  /// Empty: libcurl's own choice.
  std::string proxy;
  std::string ca_file;
  std::string ca_folder;
  /// How long the server may be silent.
  std::chrono::seconds metadata_timeout{};
  std::chrono::seconds download_timeout{};
};

Settings settings_from_environment();

}  // namespace shardrun::hub
