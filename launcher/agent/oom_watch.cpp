#include "launcher/agent/oom_watch.h"

#include <fstream>
#include <string>
#include <utility>

namespace shardrun::launcher {

OomWatch::OomWatch(std::filesystem::path counters) : counters_(std::move(counters)) { forget(); }

void OomWatch::age() { older_count_ = std::exchange(newer_count_, read_count()); }

void OomWatch::forget() { older_count_ = newer_count_ = read_count(); }

std::int64_t OomWatch::read_count() const {
  std::ifstream file(counters_);
  std::string name;
  for (std::int64_t count = 0; file >> name >> count;) {
    if (name == "oom_kill") return count;
  }
  return 0;
}

}  // namespace shardrun::launcher
