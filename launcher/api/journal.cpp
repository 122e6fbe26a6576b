#include "launcher/api/journal.h"

#include <algorithm>

namespace shardrun::launcher {
namespace {

std::size_t bytes_of(const std::string& event) { return sizeof(std::string) + event.size(); }

}  // namespace

void Journal::append(v1::JobEvent event) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  event.set_unix_seconds(now.count());
  const std::lock_guard lock(mutex_);
  if (ended_) return;
  ended_ = event.has_ended();
  event.set_sequence(++newest_);
  bytes_ += bytes_of(events_.emplace_back(event.SerializeAsString()));
  while (bytes_ > max_bytes_ && events_.size() > 1) {
    bytes_ -= bytes_of(events_.front());
    events_.pop_front();
  }
  grown_.notify_all();
}

std::optional<v1::JobEvent> Journal::next_after(std::int64_t sequence,
                                                std::chrono::milliseconds patience) const {
  std::unique_lock lock(mutex_);
  if (!grown_.wait_for(lock, patience, [&] { return newest_ > sequence; })) return std::nullopt;
  const std::int64_t forgotten = newest_ - std::ssize(events_);
  v1::JobEvent event;
  event.ParseFromString(events_[std::max<std::int64_t>(sequence - forgotten, 0)]);
  event.set_missed(event.sequence() - sequence - 1);
  return event;
}

std::int64_t Journal::newest() const {
  const std::lock_guard lock(mutex_);
  return newest_;
}

bool Journal::has_ended() const {
  const std::lock_guard lock(mutex_);
  return ended_;
}

}  // namespace shardrun::launcher
