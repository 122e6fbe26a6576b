#pragma once

#include "kernels/math/host_device.h"

// See Note [Shared formulas].
namespace shardrun::kernels {

template <typename F>
SHARDRUN_HD void turn(F& x, F& y, F cosine, F sine) {
  const F turned_x = x * cosine - y * sine;
  y = y * cosine + x * sine;
  x = turned_x;
}

}  // namespace shardrun::kernels
