#pragma once

#include <shardrun/v1/position.pb.h>

#include "proto/worker_types.h"

namespace shardrun::protocol {

inline v1::Position encode(const Position& position) {
  v1::Position out;
  out.set_phase(static_cast<v1::Phase>(position.phase));
  out.set_step(position.step);
  return out;
}

inline Position decode(const v1::Position& in) {
  return {.phase = static_cast<Phase>(in.phase()), .step = in.step()};
}

}  // namespace shardrun::protocol
