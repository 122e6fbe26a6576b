#include "launcher/output/metrics.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/format.h>

#include "launcher/output/console.h"
#include "runtime/base/text.h"

namespace shardrun::launcher {
namespace {

/// A metric needs an entry only to have a chart, or a place on the console.
constexpr auto kMetricStyles = std::to_array<MetricStyle>({
    {.name = "epoch", .zero_is_unknown = true},
    {.name = "tokens", .zero_is_unknown = true},
    {.name = "learning_rate", .title = "Learning rate"},
    {.name = "grad_norm", .title = "Gradient norm", .remark = "before clipping", .may_be_log = true},
    {.name = "tokens_per_second",
     .title = "Throughput",
     .remark = "tokens a second, all workers",
     .zero_is_unknown = true,
     .text = [](double mean) { return format_count(std::llround(mean)) + " tokens/s"; }},
    {.name = "mfu", .text = [](double mean) { return fmt::format("{:.0f}% MFU", 100 * mean); }},
    {.name = "step_seconds", .title = "Step time", .remark = "seconds", .may_be_log = true},
});

}  // namespace

std::span<const MetricStyle> metric_styles() { return kMetricStyles; }

MetricValue typed(const std::string& name, double value) {
  const bool counts = std::ranges::any_of(std::array{"_samples", "_steps", "_step", "_tokens", "_bytes"},
                                          [&](const char* suffix) { return name.ends_with(suffix); });
  if (counts && std::abs(value) < 1e18 && value == std::floor(value)) return static_cast<std::int64_t>(value);
  return value;
}

std::vector<std::pair<std::string, MetricValue>> line_of(const protocol::StepMetrics& metrics) {
  std::vector<std::pair<std::string, MetricValue>> line = {
      {"step", metrics.step},
      {"epoch", metrics.epoch},
      {"loss", metrics.loss},
      {"grad_norm", metrics.grad_norm},
      {"learning_rate", metrics.learning_rate},
      {"loss_scale", metrics.loss_scale},
      {"skipped", metrics.skipped},
      {"tokens", metrics.tokens},
      {"step_seconds", metrics.step_seconds},
      {"tokens_per_second", metrics.tokens_per_second()}};
  if (metrics.mfu) line.emplace_back("mfu", *metrics.mfu);
  if (metrics.peak_device_bytes) line.emplace_back("peak_device_bytes", *metrics.peak_device_bytes);
  for (const auto& [name, value] : metrics.extra) line.emplace_back(name, typed(name, value));
  return line;
}

protocol::Results measured_in(const protocol::StepMetrics& metrics) {
  protocol::Results numbers;
  for (const auto& [name, value] : line_of(metrics)) {
    if (name == "step" || std::holds_alternative<bool>(value)) continue;
    const double number = std::visit([](auto any) { return static_cast<double>(any); }, value);
    const auto* style = std::ranges::find(kMetricStyles, name, &MetricStyle::name);
    if (number != 0 || style == kMetricStyles.end() || !style->zero_is_unknown) numbers.emplace(name, number);
  }
  return numbers;
}

std::vector<std::string> recent_figures(const RecentSteps& steps, std::int64_t total_steps,
                                        std::span<const MetricStyle> styles) {
  const std::size_t count = std::min(steps.size(), kAveragedSteps);
  protocol::Results sums;
  protocol::Results weights;
  double seconds = 0;
  for (auto step = steps.end() - count; step != steps.end(); ++step) {
    seconds += step->step_seconds;
    for (const auto& [name, value] : measured_in(*step)) {
      if (!std::isfinite(value)) continue;
      sums[name] += value * step->step_seconds;
      weights[name] += step->step_seconds;
    }
  }
  if (!(seconds > 0)) return {};
  std::vector<std::string> figures;
  for (const MetricStyle& style : styles) {
    const std::string name(style.name);
    if (style.text != nullptr && weights[name] > 0) figures.push_back(style.text(sums[name] / weights[name]));
  }
  const Seconds left(std::max<std::int64_t>(total_steps - steps.back().step, 0) * seconds / count);
  figures.push_back(total_steps > 0 ? format_duration(left) + " left"
                                    : fmt::format("{:.3g} s a step", seconds / count));
  return figures;
}

}  // namespace shardrun::launcher
