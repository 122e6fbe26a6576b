#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/base/files.h"

namespace shardrun::launcher {

/// Leaves out a last line that is still being written. A file that is missing has no lines.
void for_each_line(const std::filesystem::path& file, const std::function<void(const std::string&)>& take);

/// The number that a line of JSON has for `key`: NaN for null, and unset without the key. It only searches
/// the text, since a file may have millions of lines.
std::optional<double> number_in(std::string_view line, std::string_view key);

/// A JSON Lines file in which each line has a "step", and each step at most one line, in ascending order.
class StepLog {
 public:
  /// The whole lines of a file, up to some step.
  struct Extent {
    std::int64_t bytes = 0;
    std::int64_t last_step = 0;
    std::int64_t skipped_steps = 0;
  };

  static Extent measure(const std::filesystem::path& path,
                        std::int64_t last_step = std::numeric_limits<std::int64_t>::max());

  /// Touches nothing yet.
  explicit StepLog(std::filesystem::path path) : path_(std::move(path)) {}

  /// Drops the lines after `step`, and a last line that a crash tore.
  void rewind(std::int64_t step);
  /// Replaces any lines from `step` on. `line` has no newline.
  void append(std::int64_t step, const std::string& line);
  void sync() const;

  /// Whether anybody else writes to the file, or wrote it. Each of our own lines contains `signature`.
  bool has_another_writer(std::string_view signature) const;

  std::int64_t skipped_steps() const { return extent_ ? extent_->skipped_steps : 0; }

 private:
  std::filesystem::path path_;
  std::optional<File> file_;
  std::optional<Extent> extent_;
};

}  // namespace shardrun::launcher
