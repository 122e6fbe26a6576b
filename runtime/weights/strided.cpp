#include "runtime/weights/strided.h"

#include <algorithm>
#include <vector>

namespace shardrun::weights {
namespace {

constexpr std::int64_t kLongestRun = std::int64_t{1} << 18;
/// A run this short costs no more than the call that reads it.
constexpr std::int64_t kShortRun = 1024;
/// A longer one is read whole if one of this many of its elements is wanted.
constexpr std::int64_t kSparsest = 8;

struct Axis {
  std::int64_t size = 0;
  /// In the storage, and in the result.
  std::int64_t from = 0;
  std::int64_t to = 0;

  std::int64_t reach() const { return (size - 1) * from; }
};

void scatter(std::span<const Axis> axes, const float* from, float* to) {
  const Axis& axis = axes.front();
  for (std::int64_t i = 0; i < axis.size; ++i, from += axis.from, to += axis.to) {
    if (axes.size() == 1) {
      *to = *from;
    } else {
      scatter(axes.subspan(1), from, to);
    }
  }
}

/// Halves a box of elements until each part lies closely enough together to be read as one run.
void read_box(std::vector<Axis>& axes, std::int64_t first, float* out, const RunReader& read) {
  std::int64_t wanted = 1;
  std::int64_t run = 1;
  for (const Axis& axis : axes) {
    wanted *= axis.size;
    run += axis.reach();
  }
  if (run <= std::clamp(wanted * kSparsest, kShortRun, kLongestRun)) {
    std::vector<float> values(run);
    read(first, values);
    return scatter(axes, values.data(), out);
  }
  Axis& longest = *std::ranges::max_element(axes, {}, &Axis::reach);
  const std::int64_t size = longest.size;
  const std::int64_t half = size / 2;
  longest.size = half;
  read_box(axes, first, out, read);
  longest.size = size - half;
  read_box(axes, first + half * longest.from, out + half * longest.to, read);
  longest.size = size;
}

}  // namespace

void read_strided(std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
                  std::int64_t begin, std::span<float> out, const RunReader& read) {
  // A range is a few boxes: the rest of a row, whole rows, and the start of a row, in each dimension.
  while (!out.empty()) {
    std::vector<Axis> axes;
    std::int64_t first = 0;
    std::int64_t taken = 1;
    std::int64_t inner = 1;
    for (std::size_t i = shape.size(); i-- > 0; inner *= shape[i]) {
      const std::int64_t index = begin / inner % shape[i];
      first += index * strides[i];
      if (taken != inner) continue;
      axes.insert(axes.begin(), {std::min(shape[i] - index, std::ssize(out) / inner), strides[i], inner});
      taken *= axes.front().size;
    }
    read_box(axes, first, out.data(), read);
    begin += taken;
    out = out.subspan(taken);
  }
}

}  // namespace shardrun::weights
