#include "launcher/agent/oom_watch.h"

#include <utility>

#include "runtime/base/host_memory.h"

namespace shardrun::launcher {

OomWatch::OomWatch(std::filesystem::path counters) : counters_(std::move(counters)) { forget(); }

void OomWatch::age() { older_count_ = std::exchange(newer_count_, read_count()); }

void OomWatch::forget() { older_count_ = newer_count_ = read_count(); }

std::int64_t OomWatch::read_count() const { return read_number(counters_, "oom_kill ").value_or(0); }

}  // namespace shardrun::launcher
