#include "worker/doctor/gpus.h"

namespace shardrun::worker {

Gpus survey_gpus() { return {.why_none = "this is the CPU flavour; SHARDRUN_FLAVOR=cuda builds for GPUs"}; }

}  // namespace shardrun::worker
