#include <cmath>

#include "runtime/base/error.h"
#include "runtime/config/keys.h"
#include "runtime/config/parts.h"
#include "runtime/config/syntax.h"

namespace shardrun::config {
namespace {

constexpr int kMaxWorkers = 4096;
constexpr Type kSeconds{.shape = Shape::kNumber, .min = 0, .max = 1e8, .excludes_min = true};

int worker_count(Settings& settings) {
  const std::string text = settings.text("nproc_per_node");
  if (text == "gpu") settings.imply("device", "cuda", "nproc_per_node");
  if (text == "auto" || text == "gpu") return 0;
  const double count = parse_number(text).value_or(0);
  if (count < 1 || count > kMaxWorkers || count != std::floor(count)) {
    throw InputError("{}, but it must be auto, gpu, or an integer from 1 to {}",
                     settings.quote("nproc_per_node"), kMaxWorkers);
  }
  return static_cast<int>(count);
}

}  // namespace

void add_launch_keys(KeyTable& t) {
  t.honoured("nproc_per_node", kText, "auto",
             "Workers: a number, or auto or gpu for one per GPU (one on a host without any)");
  t.honoured("device", one_of("auto cpu cuda"), "auto", "What the workers compute on");
  t.honoured("use_cpu", kBoolean, "false", "True is the device cpu");
  t.honoured("collectives", one_of("auto nccl gloo shm"), "auto", "The transport between workers");
  t.honoured("max_restarts", kCount, "3", "Recoveries before the job fails");
  t.honoured("heartbeat_timeout", kSeconds, "10", "Seconds until a silent worker is a fault");
  t.honoured("step_timeout", kSeconds, "300", "Seconds until a job without progress is a fault");
  t.alias("no_cuda", "use_cpu");
  t.alias("num_gpus", "nproc_per_node");
  t.harmless("standalone master_addr master_port", kAnything, "The coordinator picks a free port");
  t.unsupported("nnodes num_nodes", "1 1:1", "A job runs on one host");
  t.unsupported("hostfile node_rank rdzv_endpoint", "0", "A job runs on one host");
  t.unsupported("use_mps_device tpu_num_cores tpu_metrics_debug", "false",
                "The devices are CPUs and NVIDIA GPUs");
}

LaunchConfig launch_of(Settings& settings) {
  if (is_set_to(settings, "use_cpu", true)) settings.imply("device", "cpu", "use_cpu");
  const LaunchConfig launch{.nproc_per_node = worker_count(settings),
                            .device = choice<DeviceChoice>(settings, "device"),
                            .collectives = choice<Transport>(settings, "collectives"),
                            .max_restarts = static_cast<int>(settings.integer("max_restarts")),
                            .heartbeat_timeout_seconds = settings.number("heartbeat_timeout"),
                            .step_timeout_seconds = settings.number("step_timeout")};
  if (launch.device == DeviceChoice::kCpu && launch.collectives == Transport::kNccl) {
    throw InputError("{}, which needs GPUs, but the device is cpu; use shm or gloo",
                     settings.quote("collectives"));
  }
  return launch;
}

}  // namespace shardrun::config
