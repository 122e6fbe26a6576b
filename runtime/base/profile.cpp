#include "runtime/base/profile.h"

#include <chrono>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "runtime/base/profile_record.h"

namespace shardrun::profile {
namespace {

constexpr std::int64_t kStillOpen = -1;

std::int64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// One thread writes to it, and any may read it.
class Recorder {
 public:
  explicit Recorder(const char* name) : track_{.name = name} {}

  Part current_part() const { return stack_.empty() ? Part::kOther : stack_.back().part; }

  void open(Part part, std::string_view name) {
    const std::lock_guard lock(mutex_);
    auto& indices = indices_[static_cast<std::size_t>(part)];
    auto found = indices.find(name);
    if (found == indices.end()) {
      found = indices.emplace(name, track_.totals.size()).first;
      track_.totals.push_back({.name = std::string(name), .part = part});
    }
    const std::int64_t start = now();
    stack_.push_back({.part = part, .total = found->second, .event = track_.events.size(), .start = start});
    if (track_.events.size() < kEventsPerTrack) track_.events.push_back({found->second, start, kStillOpen});
  }

  void close() {
    const Frame frame = stack_.back();
    const std::int64_t nanoseconds = now() - frame.start;
    stack_.pop_back();
    if (!stack_.empty()) stack_.back().inner_nanoseconds += nanoseconds;
    const std::lock_guard lock(mutex_);
    Total& total = track_.totals[frame.total];
    ++total.calls;
    total.self_nanoseconds += nanoseconds - frame.inner_nanoseconds;
    if (frame.event < kEventsPerTrack) track_.events[frame.event].nanoseconds = nanoseconds;
  }

  void clear_totals() {
    const std::lock_guard lock(mutex_);
    for (Total& total : track_.totals) total.calls = total.self_nanoseconds = 0;
  }

  Track copy() {
    const std::lock_guard lock(mutex_);
    Track track = track_;
    std::erase_if(track.events, [](const Event& event) { return event.nanoseconds == kStillOpen; });
    return track;
  }

 private:
  struct Frame {
    Part part;
    std::size_t total;
    std::size_t event;
    std::int64_t start;
    std::int64_t inner_nanoseconds = 0;
  };

  std::vector<Frame> stack_;
  std::array<std::map<std::string, std::size_t, std::less<>>, kParts> indices_;
  std::mutex mutex_;
  Track track_;
};

/// Recorders outlive their threads.
struct Registry {
  std::mutex mutex;
  std::vector<std::unique_ptr<Recorder>> recorders;
};

Registry& registry() {
  static Registry instance;
  return instance;
}

thread_local const char* thread_name = "helper";

Recorder& own_recorder() {
  thread_local Recorder* const recorder = [] {
    const std::lock_guard lock(registry().mutex);
    return registry().recorders.emplace_back(std::make_unique<Recorder>(thread_name)).get();
  }();
  return *recorder;
}

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

void detail::open(std::string_view name) { open(own_recorder().current_part(), name); }

void detail::open(Part part, std::string_view name) { own_recorder().open(part, name); }

void detail::close() { own_recorder().close(); }

void name_thread(const char* name) { thread_name = name; }

std::atomic<bool> detail::recording = false;

void set_recording(bool on) { detail::recording = on; }

void clear_totals() {
  const std::lock_guard lock(registry().mutex);
  for (const auto& recorder : registry().recorders) recorder->clear_totals();
}

std::vector<Track> tracks() {
  Recorder& own = own_recorder();
  std::vector<Track> result{own.copy()};
  const std::lock_guard lock(registry().mutex);
  for (const auto& recorder : registry().recorders) {
    if (recorder.get() != &own) result.push_back(recorder->copy());
  }
  return result;
}

std::array<std::int64_t, kParts> nanoseconds_by_part(const Track& track) {
  std::array<std::int64_t, kParts> sums{};
  for (const Total& total : track.totals)
    sums[static_cast<std::size_t>(total.part)] += total.self_nanoseconds;
  return sums;
}

const char* name_of(Part part) {
  constexpr std::array<const char*, kParts> kNames{"compute", "gathers", "reduction", "optimizer",
                                                   "data",    "peers",   "other"};
  return kNames[static_cast<std::size_t>(part)];
}

std::string chrome_trace(const std::vector<Track>& tracks, int rank) {
  std::string text = fmt::format(
      R"({{"traceEvents":[{{"ph":"M","name":"process_name","pid":{0},"args":{{"name":"rank {0}"}}}})", rank);
  const auto out = std::back_inserter(text);
  for (std::size_t thread = 0; thread < tracks.size(); ++thread) {
    const Track& track = tracks[thread];
    text += ",\n";
    fmt::format_to(out, R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":{}}}}})", rank,
                   thread, json_string(track.name));
    std::vector<std::string> names;
    names.reserve(track.totals.size());
    for (const Total& total : track.totals) names.push_back(json_string(total.name));
    for (const Event& event : track.events) {
      text += ",\n";
      // Microseconds, from integers: a double would round those of a host that has been up for months.
      fmt::format_to(out,
                     R"({{"ph":"X","name":{},"cat":"{}","pid":{},"tid":{},"ts":{}.{:03},"dur":{}.{:03}}})",
                     names[event.total], name_of(track.totals[event.total].part), rank, thread,
                     event.start_nanoseconds / 1000, event.start_nanoseconds % 1000, event.nanoseconds / 1000,
                     event.nanoseconds % 1000);
    }
  }
  return text + "]}\n";
}

}  // namespace shardrun::profile
