#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "launcher/system/descriptor.h"

namespace shardrun::launcher {

/// The output folder of a job that was given none. Only its owner can enter it.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::string& command)
      : path_(std::filesystem::temp_directory_path() / ("shardrun-" + command + "-XXXXXX")) {
    if (::mkdtemp(path_.data()) == nullptr) throw_system_error("create " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    if (!keep_ || std::filesystem::is_empty(path_, ignored)) std::filesystem::remove_all(path_, ignored);
  }

  std::filesystem::path path() const { return std::filesystem::absolute(path_); }
  void keep() { keep_ = true; }

 private:
  std::string path_;
  bool keep_ = false;
};

}  // namespace shardrun::launcher
