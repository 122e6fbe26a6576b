#pragma once

#include <string>
#include <string_view>
#include <vector>

/// Pictures as SVG, which the page's style sheet colours.
namespace shardrun::launcher {

struct Point {
  double step = 0;
  /// One that is not finite is marked, not drawn.
  double value = 0;
};

/// In ascending order of steps.
using Series = std::vector<Point>;

/// Something that happened at a step.
struct Mark {
  double step = 0;
  /// A class of the style sheet.
  std::string_view style;
  std::string text;
};

struct Frame {
  /// In pixels.
  int width = 0;
  int height = 0;
  double last_step = 1;
  /// A line chart shows those of the style "fault".
  std::vector<Mark> marks;
};

/// `line` with `dots` over it. Where several steps share a pixel, the line is their mean and a band
/// around it their range. The scale is logarithmic if the values span many powers of ten and `may_be_log`.
std::string line_chart(const Frame& frame, const Series& line, const Series& dots = {},
                       bool may_be_log = false);

/// The frame's marks, in a lane for each of `styles`.
std::string lane_chart(const Frame& frame, const std::vector<std::string_view>& styles);

/// Four significant digits at most: "0.25", "5e-05", "12.5k".
std::string short_number(double value);

/// Fit for the content of an element or a quoted attribute, whatever the bytes.
std::string escaped(std::string_view text);

}  // namespace shardrun::launcher
