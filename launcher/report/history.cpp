#include "launcher/report/history.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "launcher/output/metrics.h"
#include "launcher/output/step_log.h"
#include "proto/memory_table.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr auto kKindNames = std::to_array<std::string_view>({"start", "save", "fault", "restart", "end"});

void take_step(std::string_view line, History& history) {
  const double step = number_in(line, "step").value_or(NAN);
  if (!std::isfinite(step)) return;
  history.loss.push_back({step, number_in(line, "loss").value_or(NAN)});
  const double tokens = number_in(line, "tokens").value_or(NAN);
  const double seconds = number_in(line, "step_seconds").value_or(NAN);
  for (const MetricStyle& style : metric_styles()) {
    if (style.title.empty()) continue;
    // The lines of the first release have the tokens and the time, but not the speed.
    const auto value = style.name == "tokens_per_second" ? tokens / seconds : number_in(line, style.name);
    if (value && (value != 0 || !style.zero_is_unknown))
      history.metrics[style.name].push_back({step, *value});
  }
  if (!std::isfinite(tokens + seconds)) return;
  history.tokens += tokens;
  history.seconds += seconds;
}

protocol::Results numbers_in(const std::string& text) {
  const Json json = Json::parse(text, nullptr, false);
  protocol::Results numbers;
  if (!json.is_object()) return numbers;
  for (const auto& [key, value] : json.items()) {
    if (value.is_number() || value.is_null()) numbers[key] = value.is_null() ? NAN : value.get<double>();
  }
  return numbers;
}

void take_evaluation(const std::string& line, History& history) {
  protocol::Results numbers = numbers_in(line);
  const auto step = numbers.extract("step");
  if (!step || !std::isfinite(step.mapped())) return;
  for (const auto& [key, value] : numbers) history.evaluations[key].push_back({step.mapped(), value});
}

void take_milestone(const std::string& line, History& history) {
  try {
    const Json json = Json::parse(line);
    const auto* kind = std::ranges::find(kKindNames, json.at("kind").get<std::string>());
    if (kind == kKindNames.end()) return;
    history.timeline.push_back({.kind = static_cast<Milestone::Kind>(kind - kKindNames.begin()),
                                .step = json.at("step").get<std::int64_t>(),
                                .text = json.at("text").get<std::string>(),
                                .unix_seconds = json.at("unix_seconds").get<std::int64_t>()});
  } catch (const Json::exception&) {
    return;
  }
}

}  // namespace

std::string_view name(Milestone::Kind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

std::string timeline_line(const Milestone& milestone) {
  const Json json = {{"kind", name(milestone.kind)},
                     {"step", milestone.step},
                     {"text", milestone.text},
                     {"unix_seconds", milestone.unix_seconds}};
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string memory_line(std::int64_t step, std::int64_t bytes) {
  return fmt::format(R"({{"step":{},"bytes":{}}})", step, bytes);
}

History read_history(const fs::path& output_dir) {
  const ControlFiles files(output_dir);
  History history{.results = numbers_in(content_or_nothing(output_dir / kResultsFile)),
                  .memory_plan = content_or_nothing(protocol::memory_table_file(output_dir))};
  for_each_line(output_dir / kMetricsFile, [&](const std::string& line) { take_step(line, history); });
  for_each_line(output_dir / kEvaluationsFile,
                [&](const std::string& line) { take_evaluation(line, history); });
  for_each_line(files.timeline, [&](const std::string& line) { take_milestone(line, history); });
  for_each_line(files.memory, [&](const std::string& line) {
    const Point point{number_in(line, "step").value_or(NAN), number_in(line, "bytes").value_or(NAN)};
    if (std::isfinite(point.step)) history.memory_bytes.push_back(point);
  });
  return history;
}

}  // namespace shardrun::launcher
