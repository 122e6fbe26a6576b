#include "launcher/output/resume_record.h"

#include <fmt/ranges.h>

#include "launcher/output/folder_claim.h"
#include "runtime/base/files.h"
#include "runtime/base/seeds.h"

namespace shardrun::launcher {

namespace fs = std::filesystem;

// The command is kept as a hash, since its arguments may hold secrets.
ResumeRecord::ResumeRecord(const fs::path& log_dir, const std::vector<std::string>& command)
    : file_(ControlFiles(log_dir).folder / "resume"),
      heading_(fmt::format("{:016x} ", derive_seed(0, fmt::to_string(fmt::join(command, "\n"))))) {}

std::string ResumeRecord::checkpoint() const {
  std::error_code ignored;
  const std::string text = fs::is_regular_file(file_, ignored) ? read_file(file_) : "";
  return text.starts_with(heading_) ? text.substr(heading_.size()) : "";
}

void ResumeRecord::set(const std::string& checkpoint) const {
  write_file_atomically(file_, heading_ + checkpoint);
}

void ResumeRecord::clear() const {
  std::error_code ignored;
  fs::remove(file_, ignored);
}

}  // namespace shardrun::launcher
