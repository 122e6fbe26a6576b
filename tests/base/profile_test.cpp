#include "runtime/base/profile.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "runtime/base/profile_record.h"

namespace shardrun::profile {
namespace {

/// What `work` leaves on a new thread's track.
Track record(const char* thread, void (*work)()) {
  set_recording(true);
  std::thread([&] {
    name_thread(thread);
    work();
  }).join();
  set_recording(false);
  const std::vector<Track> all = tracks();
  return all.at(std::ranges::find(all, thread, &Track::name) - all.begin());
}

TEST(Profile, NestedSpansCountAsSelfTimeAndInheritTheirPart) {
  const Track track = record("nested", [] {
    const Span outer(Part::kCompute, "forward");
    {
      const Span copy("copy");
    }
    const Span gather(Part::kGathers, "gather");
    const Span copy("copy");
  });
  ASSERT_EQ(track.totals.size(), 4);
  ASSERT_EQ(track.events.size(), 4);
  EXPECT_EQ(track.totals[1].part, Part::kCompute);
  EXPECT_EQ(track.totals[3].part, Part::kGathers);
  const auto parts = nanoseconds_by_part(track);
  EXPECT_EQ(parts[static_cast<int>(Part::kGathers)], track.events[2].nanoseconds);
  EXPECT_EQ(std::reduce(parts.begin(), parts.end()), track.events[0].nanoseconds);
}

TEST(Profile, OnlySpansThatBeginWhileItIsOnAreRecorded) {
  const Track track = record("switched", [] {
    set_recording(false);
    const Span before("before");
    set_recording(true);
    const Span during("during");
    set_recording(false);
  });
  ASSERT_EQ(track.totals.size(), 1);
  EXPECT_EQ(track.totals[0].name, "during");
  EXPECT_EQ(track.totals[0].calls, 1);
}

TEST(Profile, ALongRunKeepsItsFirstEventsAndAllItsTotals) {
  const Track track = record("long", [] {
    const Span all("all");
    for (std::size_t i = 0; i < kEventsPerTrack + 5; ++i) const Span one("one");
  });
  EXPECT_EQ(track.events.size(), kEventsPerTrack);
  EXPECT_EQ(track.totals[track.events[0].total].name, "all");
  EXPECT_EQ(track.totals[1].calls, kEventsPerTrack + 5);
}

TEST(Profile, TheTraceIsJsonInMicrosecondsWhateverTheNames) {
  const Track track{.name = "main",
                    .totals = {{.name = "a \"b\"\n\xff", .part = Part::kData}},
                    .events = {{.total = 0, .start_nanoseconds = 2'005, .nanoseconds = 40}}};
  const nlohmann::json expected{
      {"ph", "X"},  {"name", "a \"b\"\n\uFFFD"}, {"cat", "data"}, {"pid", 3}, {"tid", 0}, {"ts", 2.005},
      {"dur", 0.04}};
  EXPECT_EQ(nlohmann::json::parse(chrome_trace({track}, 3))["traceEvents"].back(), expected);
}

}  // namespace
}  // namespace shardrun::profile
