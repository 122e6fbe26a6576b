#include "launcher/output/step_log.h"

#include <cstdlib>
#include <fstream>
#include <string_view>

#include <fcntl.h>

namespace shardrun::launcher {
namespace {

/// The text after a key. A million lines are scanned at each restart, so they are not parsed.
std::string_view value_of(std::string_view quoted_key, std::string_view line) {
  const std::size_t key = line.find(quoted_key);
  if (key == std::string_view::npos) return "";
  const std::size_t value = line.find_first_not_of(": ", key + quoted_key.size());
  return value == std::string_view::npos ? "" : line.substr(value);
}

bool is_skipped(std::string_view line) { return value_of("\"skipped\"", line).starts_with("true"); }

/// Unset for a line that is not a whole record.
std::optional<std::int64_t> step_of(const std::string& line) {
  const std::string_view value = value_of("\"step\"", line);
  if (value.empty() || !line.starts_with('{') || !line.ends_with('}')) return std::nullopt;
  return std::strtoll(std::string(value.substr(0, 20)).c_str(), nullptr, 10);
}

}  // namespace

StepLog::Extent StepLog::measure(const std::filesystem::path& path, std::int64_t last_step) {
  Extent extent;
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return extent;
  std::ifstream in(path, std::ios::binary);
  std::int64_t bytes = 0;
  for (std::string line; std::getline(in, line) && !in.eof();) {
    bytes += std::ssize(line) + 1;
    const std::optional<std::int64_t> step = step_of(line);
    if (step > last_step) break;
    if (!step) continue;
    extent = {.bytes = bytes,
              .last_step = *step,
              .skipped_steps = extent.skipped_steps + (is_skipped(line) ? 1 : 0)};
  }
  return extent;
}

void StepLog::rewind(std::int64_t step) {
  extent_ = measure(path_, step);
  if (std::filesystem::is_regular_file(path_)) std::filesystem::resize_file(path_, extent_->bytes);
}

void StepLog::append(std::int64_t step, const std::string& line) {
  if (!extent_ || step <= extent_->last_step) rewind(step - 1);
  if (!file_) file_.emplace(path_, O_WRONLY | O_CREAT);
  const std::string text = line + '\n';
  file_->write_at(extent_->bytes, std::as_bytes(std::span(text)));
  extent_->bytes += std::ssize(text);
  extent_->last_step = step;
  extent_->skipped_steps += is_skipped(line) ? 1 : 0;
}

void StepLog::sync() const {
  if (file_) file_->sync();
}

}  // namespace shardrun::launcher
