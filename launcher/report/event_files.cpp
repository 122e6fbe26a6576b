#include "launcher/report/event_files.h"

#include <bit>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <map>

#include <absl/crc/crc32c.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <tensorboard/event.pb.h>

#include "proto/names.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;
using tensorboard::Event;

static_assert(std::endian::native == std::endian::little);

constexpr std::uint64_t kMaxEventBytes = 16 << 20;
/// A record is a length, its checksum, the event, and its checksum.
constexpr std::size_t kHeaderBytes = 12;
constexpr std::size_t kChecksumBytes = 4;

std::string bytes_of(auto number) { return {reinterpret_cast<const char*>(&number), sizeof number}; }

std::string with_checksum(const std::string& bytes) {
  const auto crc = static_cast<std::uint32_t>(absl::ComputeCrc32c(bytes));
  return bytes + bytes_of(std::rotr(crc, 15) + 0xa282ead8U);
}

std::string record_of(const std::string& event) {
  return with_checksum(bytes_of(std::uint64_t{event.size()})) + with_checksum(event);
}

/// Unset at the end of the file, and at a record that a crash tore.
std::optional<Event> read_event(std::istream& in) {
  std::string record(kHeaderBytes, '\0');
  std::uint64_t size = 0;
  if (!in.read(record.data(), kHeaderBytes)) return std::nullopt;
  record.copy(reinterpret_cast<char*>(&size), sizeof size);
  if (size > kMaxEventBytes) return std::nullopt;
  record.resize(kHeaderBytes + size + kChecksumBytes);
  if (!in.read(&record[kHeaderBytes], size + kChecksumBytes)) return std::nullopt;
  const std::string bytes = record.substr(kHeaderBytes, size);
  Event event;
  return record == record_of(bytes) && event.ParseFromString(bytes) ? std::optional(event) : std::nullopt;
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

Event event_at(std::int64_t step) {
  Event event;
  event.set_wall_time(unix_seconds());
  event.set_step(step);
  return event;
}

std::string file_name(long long stamp) { return fmt::format("events.out.tfevents.{:010}.shardrun", stamp); }

/// The event files that shardrun wrote, by the time in their names. TensorBoard reads them in that order.
std::map<long long, fs::path> files_in(const fs::path& folder) {
  std::map<long long, fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string digits = entry.path().stem().extension();
    const long long stamp = digits.empty() ? 0 : std::strtoll(&digits[1], nullptr, 10);
    if (entry.path().filename() == file_name(stamp)) files[stamp] = entry.path();
  }
  return files;
}

}  // namespace

void EventFiles::begin(std::int64_t finished_steps) {
  file_.reset();
  last_step_ = 0;
  tags_at_last_step_.clear();
  fs::create_directories(folder_);
  auto stamp = static_cast<long long>(unix_seconds());
  for (const auto& [earlier, path] : files_in(folder_)) {
    if (finished_steps == 0 || !cut(path, finished_steps)) fs::remove(path);
    stamp = std::max(stamp, earlier + 1);
  }
  file_.emplace(folder_ / file_name(stamp), O_WRONLY | O_CREAT | O_EXCL);
  bytes_ = 0;
  Event version = event_at(0);
  version.set_file_version("brain.Event:2");
  append(version.SerializeAsString());
  Event start = event_at(finished_steps == 0 ? 0 : finished_steps + 1);
  start.mutable_session_log()->set_status(Event::SessionLog::START);
  append(start.SerializeAsString());
}

void EventFiles::write(std::int64_t step, const protocol::Results& scalars) {
  if (step < last_step_) return;
  Event event = event_at(step);
  for (const auto& [name, number] : scalars) {
    const std::string tag = protocol::printable(name);
    if (!note(step, tag)) continue;
    Event::Summary::Value& value = *event.mutable_summary()->add_value();
    value.set_tag(tag);
    value.set_simple_value(static_cast<float>(number));
  }
  if (event.has_summary()) append(event.SerializeAsString());
}

void EventFiles::sync() const {
  if (file_) file_->sync();
}

bool EventFiles::cut(const fs::path& path, std::int64_t last_step) {
  std::ifstream in(path, std::ios::binary);
  std::int64_t kept_bytes = 0;
  for (std::int64_t bytes = 0; const std::optional<Event> event = read_event(in);) {
    bytes += kHeaderBytes + event->ByteSizeLong() + kChecksumBytes;
    if (!event->has_summary()) continue;
    if (event->step() > last_step) break;
    kept_bytes = bytes;
    if (event->step() < last_step) continue;
    for (const Event::Summary::Value& value : event->summary().value()) note(last_step, value.tag());
  }
  fs::resize_file(path, kept_bytes);
  return kept_bytes > 0;
}

bool EventFiles::note(std::int64_t step, const std::string& tag) {
  if (std::exchange(last_step_, step) != step) tags_at_last_step_.clear();
  return tags_at_last_step_.insert(tag).second;
}

void EventFiles::append(const std::string& event) {
  const std::string record = record_of(event);
  file_.value().write_at(bytes_, std::as_bytes(std::span(record)));
  bytes_ += std::ssize(record);
}

}  // namespace shardrun::launcher
