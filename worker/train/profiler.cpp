#include "worker/train/profiler.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "runtime/base/files.h"
#include "runtime/base/profile_record.h"

namespace shardrun::worker {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::size_t kListedSpans = 25;

/// LibTorch keeps it from an operator's start to its end.
struct OperatorSpan final : at::ObserverContext {
  explicit OperatorSpan(const char* name) : span(name) {}
  profile::Span span;
};

void observe_operators() {
  const auto start = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    return std::make_unique<OperatorSpan>(call.name());
  };
  at::addThreadLocalCallback(at::RecordFunctionCallback(start).scopes(
      {at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
}

/// A track's means over the steps.
Json describe(const profile::Track& track, std::int64_t steps) {
  const auto mean = [steps](std::int64_t sum) {
    return static_cast<double>(sum) / static_cast<double>(steps);
  };
  const auto parts = profile::nanoseconds_by_part(track);
  Json result{{"thread", track.name}, {"ms", mean(std::reduce(parts.begin(), parts.end())) / 1e6}};
  for (std::size_t part = 0; part < parts.size(); ++part) {
    result["parts_ms"][profile::name_of(static_cast<profile::Part>(part))] = mean(parts[part]) / 1e6;
  }
  std::vector<profile::Total> totals = track.totals;
  std::erase_if(totals, [](const profile::Total& total) { return total.calls == 0; });
  std::ranges::sort(totals, std::greater(), &profile::Total::self_nanoseconds);
  totals.resize(std::min(totals.size(), kListedSpans));
  result["top"] = Json::array();
  for (const profile::Total& total : totals) {
    result["top"].push_back({{"name", total.name},
                             {"part", profile::name_of(total.part)},
                             {"calls", mean(total.calls)},
                             {"self_ms", mean(total.self_nanoseconds) / 1e6}});
  }
  return result;
}

std::string parts_table(const Json& thread) {
  std::string text;
  for (const auto& [part, value] : thread["parts_ms"].items()) {
    const auto milliseconds = value.get<double>();
    text += fmt::format("\n  {:<10}{:>10.1f} ms{:>6.1f}%", part, milliseconds,
                        100 * milliseconds / thread["ms"].get<double>());
  }
  return text;
}

}  // namespace

Profiler::Profiler(TrainingRank& rank) : rank_(rank) {
  if (!rank.job().profile) return;
  profile::name_thread("training");
  observe_operators();
  // A GPU's backward pass would run on a thread of autograd's, and its waits would be missing from this
  // track.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

void Profiler::begin_step() {
  if (!rank_.job().profile) return;
  // The first step pays for fresh memory and cold caches, so it counts only if it is the only one.
  if (steps_ == 1) profile::clear_totals();
  ++steps_;
  profile::set_recording(true);
  step_.emplace(profile::Part::kOther, "step");
}

void Profiler::end_step() {
  step_.reset();
  profile::set_recording(false);
}

void Profiler::write() const {
  if (steps_ == 0) return;
  const std::vector<profile::Track> tracks = profile::tracks();
  const std::int64_t steps = std::max<std::int64_t>(steps_ - 1, 1);
  Json breakdown{{"rank", rank_.index()}, {"device", rank_.device.str()}, {"steps", steps}};
  for (const profile::Track& track : tracks) breakdown["threads"].push_back(describe(track, steps));

  const std::filesystem::path folder = rank_.job().output_dir / "profile";
  rank_.control.flush();
  std::filesystem::create_directories(folder);
  write_file_atomically(folder / fmt::format("rank-{}.trace.json", rank_.index()),
                        profile::chrome_trace(tracks, rank_.index()));
  write_file_atomically(folder / fmt::format("rank-{}.json", rank_.index()), breakdown.dump(2) + '\n');
  if (!rank_.leads()) return;
  const Json& training = breakdown["threads"][0];
  rank_.control.note(
      fmt::format("a step of rank 0 takes {:.1f} ms, as the mean of {}; all ranks' traces are in {}{}{}",
                  training["ms"].get<double>(), steps, folder.string(), parts_table(training),
                  rank_.device.is_cpu()
                      ? ""
                      : "\n  These are the host's times: a GPU's work counts where the host waits for it."));
}

}  // namespace shardrun::worker
