#include "launcher/output/step_log.h"

#include <charconv>
#include <cmath>
#include <fstream>

#include <fcntl.h>

namespace shardrun::launcher {
namespace {

/// The text after the key, or "".
std::string_view value_of(std::string_view line, std::string_view key) {
  const std::string quoted = '"' + std::string(key) + '"';
  const std::size_t at = line.find(quoted);
  const std::size_t value = at == line.npos ? at : line.find_first_not_of(": ", at + quoted.size());
  return value == line.npos ? "" : line.substr(value);
}

bool is_skipped(std::string_view line) { return value_of(line, "skipped").starts_with("true"); }

}  // namespace

void for_each_line(const std::filesystem::path& file, const std::function<void(const std::string&)>& take) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(file, ignored)) return;
  std::ifstream in(file, std::ios::binary);
  for (std::string line; std::getline(in, line) && !in.eof();) take(line);
}

std::optional<double> number_in(std::string_view line, std::string_view key) {
  const std::string_view value = value_of(line, key);
  if (value.empty()) return std::nullopt;
  double number = NAN;
  std::from_chars(value.data(), value.data() + value.size(), number);
  return number;
}

StepLog::Extent StepLog::measure(const std::filesystem::path& path, std::int64_t last_step) {
  Extent extent;
  std::int64_t bytes = 0;
  bool past_it = false;
  for_each_line(path, [&](const std::string& line) {
    bytes += std::ssize(line) + 1;
    const double step = number_in(line, "step").value_or(NAN);
    const bool whole = std::abs(step) < 1e18 && line.starts_with('{') && line.ends_with('}');
    past_it = past_it || (whole && static_cast<std::int64_t>(step) > last_step);
    if (past_it || !whole) return;
    extent = {.bytes = bytes,
              .last_step = static_cast<std::int64_t>(step),
              .skipped_steps = extent.skipped_steps + (is_skipped(line) ? 1 : 0)};
  });
  return extent;
}

bool StepLog::has_another_writer(std::string_view signature) const {
  if (file_ && extent_) return file_->size() != extent_->bytes;
  if (!std::filesystem::exists(path_)) return false;
  std::int64_t ours = 0;
  std::int64_t others = 0;
  for_each_line(path_,
                [&](const std::string& line) { ++(line.find(signature) != line.npos ? ours : others); });
  // An empty file is one that its writer has opened, but has yet to flush.
  return ours == 0 || others > 0;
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
