#include "runtime/config/file_patterns.h"

#include <set>
#include <string>

#include <fnmatch.h>

namespace shardrun::config {
namespace {

namespace fs = std::filesystem;
using Part = fs::path::const_iterator;

void collect(const fs::path& found, Part part, Part end, std::set<std::string>& files) {
  std::error_code failure;
  if (part == end) {
    // A broken link stays, to be refused by name.
    if (!fs::is_directory(found, failure)) files.insert(found.string());
    return;
  }
  const Part next = std::next(part);
  if (fs::exists(found / *part, failure)) return collect(found / *part, next, end, files);
  const bool any_depth = *part == "**";
  if (any_depth && next != end) collect(found, next, end, files);
  for (const fs::directory_entry& entry : fs::directory_iterator(found, failure)) {
    if (::fnmatch(part->c_str(), entry.path().filename().c_str(), FNM_PERIOD) != 0) continue;
    if (!any_depth || next == end) collect(entry.path(), next, end, files);
    if (any_depth && !entry.is_symlink(failure)) collect(entry.path(), part, end, files);
  }
}

}  // namespace

std::vector<fs::path> matching_files(const fs::path& pattern) {
  std::set<std::string> files;
  collect({}, pattern.begin(), pattern.end(), files);
  return {files.begin(), files.end()};
}

}  // namespace shardrun::config
