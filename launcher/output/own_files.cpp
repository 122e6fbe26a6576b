#include "launcher/output/own_files.h"

#include <algorithm>
#include <charconv>
#include <fstream>

#include <fnmatch.h>

#include "runtime/base/files.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

// Patterns of names, as in Bash with extglob.
constexpr const char* kPredictions =
    "predict_results?(_@(cola|mnli?(-mm)|mrpc|qnli|qqp|rte|sst2|stsb|wnli)).@(txt|jsonl)";
constexpr const char* kScriptPredictions = "?(generated_)predictions.txt";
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

fs::path log_folder(const fs::path& output_dir) { return output_dir / "logs"; }

fs::path log_file(const fs::path& log_folder, int rank) {
  return log_folder / fmt::format("rank-{}.log", rank);
}

std::vector<int> ranks_with_logs(const fs::path& log_folder) {
  std::vector<int> ranks;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(log_folder, missing)) {
    const std::string name = entry.path().filename();
    int rank = -1;
    std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), rank);
    if (entry.path() == log_file(log_folder, rank)) ranks.push_back(rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

std::string last_lines(const fs::path& file, std::int64_t start, int count) {
  constexpr std::int64_t kMaxBytes = 2048;
  std::ifstream in(file, std::ios::ate | std::ios::binary);
  const std::int64_t size = in.tellg();
  std::string text(std::clamp<std::int64_t>(size - start, 0, kMaxBytes), '\0');
  if (!in.seekg(size - std::ssize(text)).read(text.data(), std::ssize(text))) return {};
  return last_lines(std::move(text), count);
}

std::string last_lines(std::string text, int count) {
  text.erase(text.find_last_not_of('\n') + 1);
  for (std::size_t at = text.size(); at-- > 0;) {
    if (text[at] == '\n' && --count == 0) return text.substr(at + 1);
  }
  return text;
}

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
  const std::string published = fmt::format("{}|{}|{}|{}|{}", kReportFile, kResultsFile, kFailureFile,
                                            kPredictions, kScriptPredictions);
  remove_files(matching(output_dir, partial(published)));
  remove_files(matching(ControlFiles(output_dir).folder, partial("*")));
  remove_files(matching(log_folder(output_dir), partial("memory.txt")));
  remove_files(matching(output_dir / "profile", partial(kProfiles)));
}

std::vector<fs::path> worker_results(const fs::path& output_dir) {
  std::vector<fs::path> paths = matching(output_dir / "profile", kProfiles);
  for (const fs::path& path : matching(output_dir, kPredictions)) paths.push_back(path);
  // Users name files so too. These are ours only if the last predictions were of a task that writes them.
  if (matching(output_dir, kPredictions) == std::vector{output_dir / "predict_results.jsonl"})
    std::ranges::copy(matching(output_dir, kScriptPredictions), std::back_inserter(paths));
  return paths;
}

void remove_worker_results(const fs::path& output_dir) { remove_files(worker_results(output_dir)); }

}  // namespace shardrun::launcher
