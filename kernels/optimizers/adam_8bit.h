#pragma once

#include "kernels/optimizers/adam.h"

namespace shardrun::kernels {

/// Adam's formula, over moments that most parameters keep in 8 bits; see Note [Moments in 8 bits].
struct Adam8bit : Adam {
  static Description describe() {
    return {.name = "Adam8bit",
            .optim_names = "adamw_8bit adamw_bnb_8bit paged_adamw_8bit adamw_torch_8bit",
            .hyperparameters = Adam::describe().hyperparameters,
            .method = Method::kQuantised};
  }
};

}  // namespace shardrun::kernels
