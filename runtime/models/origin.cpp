#include "runtime/models/origin.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>

#include "runtime/base/seeds.h"

namespace shardrun::models {
namespace {

/// Turns 32 random bits into a standard normal by inverting its distribution, several times faster than
/// Box-Muller. The knots are spaced as floats are, 64 to an octave, so they crowd where the tail is
/// steep, and interpolating between them errs by about 1e-5.
class NormalQuantiles {
 public:
  NormalQuantiles() {
    for (std::uint32_t i = 0; i < knots_.size(); ++i) {
      const double rank = std::bit_cast<float>(kOne + (i << kFractionBits));
      knots_[i] = static_cast<float>(magnitude_exceeded_with(std::ldexp(rank, -32)));
    }
  }

  float operator()(std::uint32_t bits) const {
    const std::uint32_t place = std::bit_cast<std::uint32_t>(static_cast<float>(bits | 1U)) - kOne;
    const std::uint32_t knot = place >> kFractionBits;
    const float fraction = static_cast<float>(place % kFractionSteps) / kFractionSteps;
    const float magnitude = knots_[knot] + fraction * (knots_[knot + 1] - knots_[knot]);
    return std::bit_cast<float>(std::bit_cast<std::uint32_t>(magnitude) ^ (bits << 31));
  }

 private:
  static constexpr std::uint32_t kOne = std::bit_cast<std::uint32_t>(1.0F);
  static constexpr std::uint32_t kFractionBits = 17;
  static constexpr std::uint32_t kFractionSteps = 1U << kFractionBits;

  static double magnitude_exceeded_with(double probability) {
    double low = 0;
    double high = 8;
    for (int halving = 0; halving < 32; ++halving) {
      const double middle = (low + high) / 2;
      (std::erfc(middle / std::numbers::sqrt2) > probability ? low : high) = middle;
    }
    return low;
  }

  std::array<float, 32 * 64 + 2> knots_{};
};

void fill_normal(std::uint64_t stream, float deviation, std::int64_t begin, std::span<float> out) {
  static const NormalQuantiles normal;
  std::uint64_t element = begin;
  for (float& value : out) value = deviation * normal(mix(stream + element++) >> 32);
}

void fill_uniform(std::uint64_t stream, float bound, std::int64_t begin, std::span<float> out) {
  std::uint64_t element = begin;
  for (float& value : out) value = bound * (static_cast<float>(mix(stream + element++) >> 40) * 0x1p-23F - 1);
}

void fill_sinusoids(std::int64_t width, std::int64_t begin, std::span<float> out) {
  std::int64_t element = begin;
  for (float& value : out) {
    const std::int64_t position = element / width;
    const std::int64_t column = element++ % width;
    const double exponent = static_cast<double>(column - column % 2) / static_cast<double>(width);
    const double angle = static_cast<double>(position) / std::pow(10000.0, exponent);
    value = static_cast<float>(column % 2 == 0 ? std::sin(angle) : std::cos(angle));
  }
}

}  // namespace

void fill_fresh(const ParameterShape& parameter, const Origin& origin, std::uint64_t seed, std::int64_t begin,
                std::span<float> out) {
  const std::int64_t width = parameter.shape.back();
  switch (origin.fill) {
    case Fill::kZeros:
      std::ranges::fill(out, 0.0F);
      break;
    case Fill::kOnes:
      std::ranges::fill(out, 1.0F);
      break;
    case Fill::kNormal:
      fill_normal(derive_seed(seed, parameter.name), static_cast<float>(origin.deviation), begin, out);
      break;
    case Fill::kUniform:
      fill_uniform(derive_seed(seed, parameter.name), static_cast<float>(origin.deviation), begin, out);
      break;
    case Fill::kSinusoids:
      fill_sinusoids(width, begin, out);
      break;
  }
  if (origin.zero_row) {
    const auto place = [&](std::int64_t row) {
      return out.begin() + std::clamp<std::int64_t>(row * width - begin, 0, std::ssize(out));
    };
    std::fill(place(*origin.zero_row), place(*origin.zero_row + 1), 0.0F);
  }
}

}  // namespace shardrun::models
