#include "worker/control/control.h"

namespace shardrun::worker {

// Without gRPC, a program's rendezvous goes through PyTorch's store under any launcher.
Control* attach_to_job() { return nullptr; }

}  // namespace shardrun::worker
