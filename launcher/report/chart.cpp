#include "launcher/report/chart.h"

#include <algorithm>
#include <cmath>
#include <set>

#include <fmt/format.h>

#include "proto/names.h"

namespace shardrun::launcher {
namespace {

/// The margins, in pixels.
constexpr int kLeft = 58;
constexpr int kRight = 18;
constexpr int kTop = 10;
constexpr int kBottom = 24;
constexpr int kTooltipPixels = 8;
constexpr std::size_t kMaxVisiblePoints = 30;
constexpr double kLogRatio = 1000;
/// Beyond it, the arithmetic of an axis could overflow.
constexpr double kLargest = 1e150;

bool can_draw(double value) { return std::abs(value) < kLargest; }

/// 1, 2 or 5 times a power of ten.
double round_interval(double least) {
  const double power = std::pow(10, std::floor(std::log10(least)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= least) return factor * power;
  }
  return 10 * power;
}

/// From values to pixels.
struct Axis {
  double low = 0;
  double high = 1;
  double interval = 1;
  double low_pixel = 0;
  double high_pixel = 1;
  /// On a logarithmic axis, `low`, `high` and `interval` are powers of ten, given by their exponents.
  bool log = false;

  double pixel(double value) const {
    return low_pixel + ((log ? std::log10(value) : value) - low) / (high - low) * (high_pixel - low_pixel);
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (auto count = std::llround(low / interval); count * interval <= high + interval / 1000; ++count)
      values.push_back(log ? std::pow(10, count * interval) : count * interval);
    return values;
  }
};

Axis step_axis(const Frame& frame) {
  const double last = std::clamp(frame.last_step, 1.0, 1e15);
  return {.high = last,
          .interval = round_interval(std::max(1.0, last * 70 / frame.width)),
          .low_pixel = kLeft,
          .high_pixel = static_cast<double>(frame.width - kRight)};
}

Axis value_axis(const Frame& frame, const Series& line, const Series& dots, bool may_be_log) {
  double low = kLargest;
  double high = -kLargest;
  for (const Series* series : {&line, &dots}) {
    for (const Point& point : *series) {
      if (!can_draw(point.value)) continue;
      low = std::min(low, point.value);
      high = std::max(high, point.value);
    }
  }
  Axis axis{.low_pixel = static_cast<double>(frame.height - kBottom), .high_pixel = kTop};
  if (low > high) return axis;
  axis.log = may_be_log && low > 1 / kLargest && high > kLogRatio * low;
  if (axis.log) {
    low = std::log10(low);
    high = std::log10(high);
  } else if (const double least = std::max(std::abs(high) / 100, 1 / kLargest); high - low < least) {
    // The labels have four digits, and must differ.
    low -= high == 0 ? 1 : least;
    high += high == 0 ? 1 : least;
  }
  axis.interval = round_interval(std::max((high - low) / 5, axis.log ? 1.0 : 0.0));
  axis.low = std::floor(low / axis.interval) * axis.interval;
  axis.high = std::ceil(high / axis.interval) * axis.interval;
  return axis;
}

/// The points of a series that fall in one column of the chart.
struct Bin {
  double first_step = 0;
  double last_step = 0;
  double sum = 0;
  double low = kLargest;
  double high = -kLargest;
  int count = 0;
  bool has_gap = false;

  double step() const { return (first_step + last_step) / 2; }
  double mean() const { return sum / count; }

  std::string text() const {
    const std::string value = count > 0 ? short_number(mean()) : "not finite";
    if (first_step == last_step) return fmt::format("step {:.0f}: {}", first_step, value);
    return fmt::format("steps {:.0f} to {:.0f}: {}", first_step, last_step, value);
  }
};

std::vector<Bin> binned(const Series& series, const Axis& x, int pixels) {
  const auto column = [&](double step) { return std::floor(x.pixel(step) / pixels); };
  std::vector<Bin> bins;
  for (const auto [step, value] : series) {
    if (bins.empty() || column(step) != column(bins.back().first_step)) bins.push_back({.first_step = step});
    Bin& bin = bins.back();
    bin.last_step = step;
    bin.has_gap |= !can_draw(value);
    if (!can_draw(value)) continue;
    bin.sum += value;
    bin.low = std::min(bin.low, value);
    bin.high = std::max(bin.high, value);
    ++bin.count;
  }
  return bins;
}

std::string dot(double x, double y, std::string_view style, std::string_view text) {
  return fmt::format(R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="3"><title>{}</title></circle>)", style,
                     x, y, escaped(text));
}

std::string grid_row(const Frame& frame, double y, std::string_view label) {
  return fmt::format(
      R"(<path class="grid" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{}</text>)", kLeft,
      y, frame.width - kRight, kLeft - 8, y + 4, label);
}

std::string curve(const Series& series, const Axis& x, const Axis& y) {
  std::string line;
  std::string upper;
  std::string lower;
  std::string dots;
  for (const Bin& bin : binned(series, x, 2)) {
    const double at = x.pixel(bin.step());
    if (bin.has_gap) dots += dot(at, kTop, "fault", fmt::format("not finite near step {:.0f}", bin.step()));
    if (bin.count == 0) continue;
    if (series.size() <= kMaxVisiblePoints) dots += dot(at, y.pixel(bin.mean()), "point", bin.text());
    line += fmt::format("{:.1f},{:.1f} ", at, y.pixel(bin.mean()));
    upper += fmt::format("{:.1f},{:.1f} ", at, y.pixel(bin.high));
    lower.insert(0, fmt::format("{:.1f},{:.1f} ", at, y.pixel(bin.low)));
  }
  return fmt::format(R"(<polygon class="band" points="{}{}"/><polyline class="line" points="{}"/>{})", upper,
                     lower, line, dots);
}

std::string tooltips(const Frame& frame, const Series& series, const Axis& x) {
  std::string svg;
  for (const Bin& bin : binned(series, x, kTooltipPixels)) {
    svg += fmt::format(R"(<path class="tip" d="M{:.1f} {}V{}"><title>{}</title></path>)", x.pixel(bin.step()),
                       kTop, frame.height - kBottom, bin.text());
  }
  return svg;
}

/// The marks of one style, at most one to a pixel.
std::string marks(const Frame& frame, std::string_view style, double top, double bottom) {
  const Axis x = step_axis(frame);
  std::set<long> taken;
  std::string svg;
  for (const Mark& mark : frame.marks) {
    const long at = std::lround(x.pixel(mark.step));
    if (mark.style != style || !taken.insert(at).second) continue;
    svg += fmt::format(R"(<path class="mark {}" d="M{} {:.1f}V{:.1f}"><title>{}</title></path>)", style, at,
                       top, bottom, escaped(mark.text));
  }
  return svg;
}

std::string framed(const Frame& frame, std::string_view style, std::string content) {
  const Axis x = step_axis(frame);
  for (const double step : x.ticks()) {
    content += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", x.pixel(step),
                           frame.height - 6, short_number(step));
  }
  return fmt::format(R"(<svg class="{}" viewBox="0 0 {} {}" role="img">{}</svg>)", style, frame.width,
                     frame.height, content);
}

}  // namespace

std::string line_chart(const Frame& frame, const Series& line, const Series& dots, bool may_be_log) {
  const Axis x = step_axis(frame);
  const Axis y = value_axis(frame, line, dots, may_be_log);
  std::string svg;
  for (const double value : y.ticks()) svg += grid_row(frame, y.pixel(value), short_number(value));
  svg += tooltips(frame, line, x) + marks(frame, "fault", kTop, y.low_pixel) + curve(line, x, y);
  for (const Bin& bin : binned(dots, x, 4)) {
    if (bin.count > 0) svg += dot(x.pixel(bin.step()), y.pixel(bin.mean()), "other", bin.text());
  }
  return framed(frame, "lines", std::move(svg));
}

std::string lane_chart(const Frame& frame, const std::vector<std::string_view>& styles) {
  const double height = static_cast<double>(frame.height - kBottom) / std::ssize(styles);
  std::string svg;
  double middle = height / 2;
  for (const std::string_view style : styles) {
    svg += grid_row(frame, middle, style) + marks(frame, style, middle - height / 3, middle + height / 3);
    middle += height;
  }
  return framed(frame, "lanes", std::move(svg));
}

std::string short_number(double value) {
  if (!std::isfinite(value)) return "not finite";
  if (std::abs(value) < 1e3 || std::abs(value) >= 1e15) return fmt::format("{:.4g}", value);
  const int thousands = static_cast<int>(std::log10(std::abs(value))) / 3;
  return fmt::format("{:.4g}{}", value / std::pow(1e3, thousands), " kMGTP"[thousands]);
}

std::string escaped(std::string_view text) {
  std::string html;
  for (const char c : protocol::printable(text)) {
    const bool special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    html += special ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return html;
}

}  // namespace shardrun::launcher
