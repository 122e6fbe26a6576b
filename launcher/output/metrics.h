#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "proto/worker_types.h"

/// A step's metrics by name, and how each is shown. Every file, chart and line of text is made from these.
namespace shardrun::launcher {

/// The type decides how metrics.jsonl writes it.
using MetricValue = std::variant<bool, std::int64_t, double>;

/// The keys and values of the step's line in metrics.jsonl, in order.
std::vector<std::pair<std::string, MetricValue>> line_of(const protocol::StepMetrics& metrics);

/// A result as JSON files hold it: an integer if its name says that it counts something.
MetricValue typed(const std::string& name, double value);

/// The numbers that were measured in the step, for TensorBoard and the console.
protocol::Results measured_in(const protocol::StepMetrics& metrics);

struct MetricStyle {
  std::string_view name;
  /// The heading of its chart in report.html, and a remark beside that. Without a heading it has no chart.
  std::string_view title;
  std::string_view remark;
  /// Whether that chart may have a logarithmic scale.
  bool may_be_log = false;
  /// Whether 0 means that it was not measured. A program does not count epochs or tokens.
  bool zero_is_unknown = false;
  /// How the console and `status --watch` write its recent mean. Without this they leave it out.
  std::string (*text)(double mean) = nullptr;
};

/// In the order of the charts and of the console's line.
std::span<const MetricStyle> metric_styles();

/// In ascending order.
using RecentSteps = std::deque<protocol::StepMetrics>;

/// How many of the latest steps recent_figures() averages.
inline constexpr std::size_t kAveragedSteps = 20;

/// {"9.85k tokens/s", "41% MFU", "0:42 left"}: each metric that has a `text`, weighted by the steps' time,
/// and then the time to reach `total_steps`. If that is 0, the time of a step takes its place.
std::vector<std::string> recent_figures(const RecentSteps& steps, std::int64_t total_steps,
                                        std::span<const MetricStyle> styles = metric_styles());

}  // namespace shardrun::launcher
