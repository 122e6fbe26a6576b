#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "runtime/base/profile.h"

namespace shardrun::profile {

constexpr std::size_t kParts = static_cast<std::size_t>(Part::kOther) + 1;

/// All spans of one name and part on one thread.
struct Total {
  std::string name;
  Part part = Part::kOther;
  std::int64_t calls = 0;
  /// Without the time of the spans inside them.
  std::int64_t self_nanoseconds = 0;
};

struct Event {
  /// Its index in Track::totals.
  std::size_t total = 0;
  /// On the monotonic clock, which the processes of a host share.
  std::int64_t start_nanoseconds = 0;
  std::int64_t nanoseconds = 0;
};

/// What one thread has recorded.
struct Track {
  std::string name;
  std::vector<Total> totals;
  /// In the order of their starts.
  std::vector<Event> events;
};

/// A thread keeps the events of its first spans only. Its totals count all.
constexpr std::size_t kEventsPerTrack = 200'000;

/// Spans that begin while this is on are recorded, on every thread.
void set_recording(bool on);

/// Sets the totals to zero, and keeps the events.
void clear_totals();

/// The spans that have ended. The calling thread's track is the first.
std::vector<Track> tracks();

std::array<std::int64_t, kParts> nanoseconds_by_part(const Track& track);

/// Such as "compute".
const char* name_of(Part part);

/// In the JSON format of Chrome's and Perfetto's trace viewers.
std::string chrome_trace(const std::vector<Track>& tracks, int rank);

}  // namespace shardrun::profile
