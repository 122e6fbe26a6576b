#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/models/settings.h"

namespace shardrun::models {

/// What config.json says about rotary position embeddings.
struct Rotation {
  /// For rows of the given length: the angle by which each pair of a head's columns turns per position.
  std::function<std::vector<float>(std::int64_t length)> frequencies;
  /// Multiplies the rotated vectors.
  double amplitude = 1;
  /// max_position_embeddings, or more where the scaling stretches it.
  std::int64_t max_positions = 0;
};

/// From rope_scaling and rope_theta, or from rope_parameters. Throws InputError.
Rotation read_rotation(const Settings& settings, std::int64_t head_width);

}  // namespace shardrun::models
