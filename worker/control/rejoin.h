#pragma once

#include "worker/control/control.h"

namespace shardrun::worker {

/// For a worker that is about to replace its program, and then calls join_job() again. It blocks until the
/// coordinator expects that. All ranks must do so, since their keys in the store then start afresh.
void prepare_to_rejoin(Control& control);

}  // namespace shardrun::worker
