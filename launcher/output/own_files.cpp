#include "launcher/output/own_files.h"

#include <fstream>

#include <fnmatch.h>

#include "launcher/output/folder_claim.h"
#include "launcher/output/log_files.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

// Patterns of names, as in Bash with extglob.
constexpr const char* kPredictions = "predict_results.txt";
constexpr const char* kProfiles = "rank-+([0-9])?(.trace).json";

std::vector<fs::path> matching(const fs::path& folder, const std::string& pattern) {
  std::vector<fs::path> paths;
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator(folder, ignored)) {
    if (::fnmatch(pattern.c_str(), path.filename().c_str(), FNM_EXTMATCH) == 0) paths.push_back(path);
  }
  return paths;
}

void remove_files(const std::vector<fs::path>& paths) {
  std::error_code ignored;
  for (const fs::path& path : paths) fs::remove(path, ignored);
}

}  // namespace

bool is_ours_to_replace(const fs::path& file, std::string_view beginning) {
  std::error_code ignored;
  const fs::file_status status = fs::symlink_status(file, ignored);
  if (!fs::is_regular_file(status)) return !fs::exists(status);
  std::string found(beginning.size(), '\0');
  return std::ifstream(file, std::ios::binary).read(found.data(), std::ssize(found)) && found == beginning;
}

std::string content_or_nothing(const fs::path& file) {
  return fs::is_regular_file(file) ? read_file(file) : "";
}

void publish_file(const fs::path& output_dir, const char* name, std::string_view content) {
  const fs::path draft = ControlFiles(output_dir).folder / name;
  write_file_atomically(draft, content);
  std::error_code failure;
  fs::rename(draft, output_dir / name, failure);
  if (failure) throw Error("cannot write {}: {}", (output_dir / name).string(), failure.message());
  sync_folder(output_dir);
}

void remove_partial_files(const fs::path& output_dir) {
  const auto partial = [](const std::string& names) { return "@(" + names + ").+([0-9]).partial"; };
  const std::string published =
      fmt::format("{}|{}|{}|{}", kReportFile, kResultsFile, kFailureFile, kPredictions);
  remove_files(matching(output_dir, partial(published)));
  remove_files(matching(ControlFiles(output_dir).folder, partial("*")));
  remove_files(matching(log_folder(output_dir), partial("memory.txt")));
  remove_files(matching(output_dir / "profile", partial(kProfiles)));
}

std::vector<fs::path> worker_results(const fs::path& output_dir) {
  std::vector<fs::path> paths = matching(output_dir / "profile", kProfiles);
  for (const fs::path& path : matching(output_dir, kPredictions)) paths.push_back(path);
  return paths;
}

void remove_worker_results(const fs::path& output_dir) { remove_files(worker_results(output_dir)); }

}  // namespace shardrun::launcher
