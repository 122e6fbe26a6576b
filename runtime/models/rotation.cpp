#include "runtime/models/rotation.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

namespace shardrun::models {
namespace {

using Frequencies = std::vector<float>;

constexpr double kTurn = 2 * std::numbers::pi;

/// Rounded where transformers rounds, since a late position multiplies every error.
Frequencies geometric(double base, std::int64_t width) {
  Frequencies frequencies(width / 2);
  for (std::int64_t pair = 0; pair < width / 2; ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(width);
    frequencies[pair] = 1 / std::pow(static_cast<float>(base), exponent);
  }
  return frequencies;
}

class Reader {
 public:
  Reader(const Settings& model, std::int64_t width)
      : model_(model),
        rope_(model.section(model.section("rope_scaling").empty() ? "rope_parameters" : "rope_scaling")),
        width_(width),
        base_((rope_.has("rope_theta") ? rope_ : model_).positive("rope_theta")),
        positions_(model.size("max_position_embeddings")) {}

  Rotation read() const {
    refuse_unsupported();
    const std::string key = rope_.has("rope_type") ? "rope_type" : "type";
    const std::string type = rope_.has(key) ? rope_.text(key) : "default";
    if (type == "default") return slowed(1, positions_, [](std::int64_t, double) { return 0.0; });
    if (type == "linear") {
      return slowed(rope_.positive("factor"), positions_, [](std::int64_t, double) { return 1.0; });
    }
    if (type == "dynamic") return dynamic();
    if (type == "llama3") return llama3();
    if (type == "yarn") return yarn();
    rope_.lack(key, "use default, linear, dynamic, llama3 or yarn");
  }

 private:
  void refuse_unsupported() const {
    for (const Settings* place : {&rope_, &model_}) {
      if (place->has("partial_rotary_factor") && place->number("partial_rotary_factor") != 1) {
        place->lack("partial_rotary_factor", "only 1 is supported");
      }
    }
    for (const char* key : {"full_attention", "sliding_attention"}) {
      if (rope_.has(key)) rope_.lack(key, "a rotation for each type of layer is not supported");
    }
  }

  std::int64_t original_positions() const {
    const std::string key = "original_max_position_embeddings";
    if (model_.has(key)) return model_.size(key);
    return rope_.has(key) ? rope_.size(key) : positions_;
  }

  std::int64_t stretched(std::int64_t positions, double factor) const {
    constexpr double kMost = 1e12;
    return std::max<std::int64_t>(positions_, std::llround(std::min(kMost, positions * factor)));
  }

  /// Each pair goes `share(pair, frequency)` of the way, at most all of it, to turning `factor` times slower.
  template <typename Share>
  Rotation slowed(double factor, std::int64_t positions, const Share& share) const {
    Frequencies frequencies = geometric(base_, width_);
    for (std::int64_t pair = 0; pair < std::ssize(frequencies); ++pair) {
      const double fast = frequencies[pair];
      frequencies[pair] =
          static_cast<float>(std::lerp(fast, fast / factor, std::clamp(share(pair, fast), 0.0, 1.0)));
    }
    return {.frequencies = [frequencies](std::int64_t) { return frequencies; },
            .max_positions = stretched(positions, factor)};
  }

  /// The base grows once rows are longer than max_position_embeddings.
  Rotation dynamic() const {
    const double factor = rope_.positive("factor");
    const auto frequencies = [factor, base = base_, width = width_, most = positions_](std::int64_t length) {
      const double growth = factor * std::max(length, most) / most - (factor - 1);
      return geometric(base * std::pow(growth, width / (width - 2.0)), width);
    };
    return {.frequencies = frequencies, .max_positions = stretched(positions_, factor)};
  }

  Rotation llama3() const {
    const std::int64_t original = original_positions();
    const double low = rope_.positive("low_freq_factor");
    const double high = rope_.positive("high_freq_factor");
    if (high < low) rope_.reject("high_freq_factor", "use a number above low_freq_factor");
    return slowed(rope_.positive("factor"), original, [&](std::int64_t, double frequency) {
      const double turns = original * frequency / kTurn;
      return turns >= high ? 0 : (high - turns) / (high - low);
    });
  }

  Rotation yarn() const {
    const std::int64_t original = original_positions();
    const double factor =
        rope_.has("factor") ? rope_.positive("factor") : static_cast<double>(positions_) / original;
    const auto pair_that_turns = [&](double times) {
      return width_ * std::log(original / (times * kTurn)) / (2 * std::log(base_));
    };
    double first = pair_that_turns(nonzero_or("beta_fast", 32));
    double last = pair_that_turns(nonzero_or("beta_slow", 1));
    if (!rope_.has("truncate") || rope_.flag("truncate")) {
      first = std::floor(first);
      last = std::ceil(last);
    }
    first = std::max(first, 0.0);
    last = std::min(last, width_ - 1.0);
    const double ramp = last == first ? 0.001 : last - first;
    Rotation rotation =
        slowed(factor, original, [&](std::int64_t pair, double) { return (pair - first) / ramp; });
    rotation.amplitude = yarn_amplitude(factor);
    return rotation;
  }

  double yarn_amplitude(double factor) const {
    if (rope_.has("attention_factor")) return rope_.number("attention_factor");
    const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); };
    const double above = nonzero_or("mscale", 0);
    const double below = nonzero_or("mscale_all_dim", 0);
    return above > 0 && below > 0 ? gain(above) / gain(below) : gain(1);
  }

  double nonzero_or(const std::string& key, double otherwise) const {
    return rope_.has(key) && rope_.number(key) > 0 ? rope_.number(key) : otherwise;
  }

  const Settings& model_;
  Settings rope_;
  std::int64_t width_;
  double base_;
  std::int64_t positions_;
};

}  // namespace

Rotation read_rotation(const Settings& settings, std::int64_t head_width) {
  return Reader(settings, head_width).read();
}

}  // namespace shardrun::models
