#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

/// The files that a job writes into an output folder, which may hold the user's too.
namespace shardrun::launcher {

inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kEvaluationsFile = "evaluations.jsonl";
inline constexpr const char* kResultsFile = "all_results.json";
inline constexpr const char* kFailureFile = "failure.json";
inline constexpr const char* kReportFile = "report.html";

/// The coordinator's own files in an output folder.
struct ControlFiles {
  explicit ControlFiles(const std::filesystem::path& output_dir) : folder(output_dir / ".shardrun") {}

  std::filesystem::path folder;
  std::filesystem::path lock = folder / "lock";
  std::filesystem::path contact = folder / "contact";
  std::filesystem::path marker = folder / "marker";
  std::filesystem::path status = folder / "status.json";
  /// These are kept from one launch to the next: for the report, which covers all of them, and for a program
  /// that goes on from its last checkpoint.
  std::filesystem::path timeline = folder / "timeline.jsonl";
  std::filesystem::path memory = folder / "memory.jsonl";
  std::filesystem::path resume = folder / "resume";
};

std::filesystem::path log_folder(const std::filesystem::path& output_dir);
std::filesystem::path log_file(const std::filesystem::path& log_folder, int rank);

/// The ranks that have a log, in ascending order.
std::vector<int> ranks_with_logs(const std::filesystem::path& log_folder);

/// The last `count` lines after byte `start`, within the last 2 kB; empty if the file cannot be read.
std::string last_lines(const std::filesystem::path& file, std::int64_t start, int count);
std::string last_lines(std::string text, int count);

inline constexpr const char* kNotOurs = "shardrun did not write what has that name now, and leaves it alone";

/// Whether `file` is missing, or is a plain file that begins as ours of that name do. Only then may it be
/// replaced or removed.
bool is_ours_to_replace(const std::filesystem::path& file, std::string_view beginning);

/// Empty if there is no such file.
std::string content_or_nothing(const std::filesystem::path& file);

/// As write_file_atomically, but a kill leaves no part of it among the user's files.
void publish_file(const std::filesystem::path& output_dir, const char* name, std::string_view content);

/// Removes the parts of files that killed processes left. Call it while no worker runs.
void remove_partial_files(const std::filesystem::path& output_dir);

/// The predictions and profiles in the folder.
std::vector<std::filesystem::path> worker_results(const std::filesystem::path& output_dir);
/// Removes those of an earlier run.
void remove_worker_results(const std::filesystem::path& output_dir);

}  // namespace shardrun::launcher
