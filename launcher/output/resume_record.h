#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace shardrun::launcher {

/// A file in a program's log folder that names the last checkpoint of an unfinished command, so that the
/// same command can be given it when it is run again.
class ResumeRecord {
 public:
  ResumeRecord(const std::filesystem::path& log_dir, const std::vector<std::string>& command);

  /// Empty if there is none, or if another command saved it.
  std::string checkpoint() const;
  void set(const std::string& checkpoint) const;
  void clear() const;

 private:
  std::filesystem::path file_;
  std::string heading_;
};

}  // namespace shardrun::launcher
