#include "shardrun/config.h"

#include "runtime/config/resolve.h"
#include "runtime/zero/engine.h"
#include "shardrun/world.h"
#include "worker/control/control.h"

namespace shardrun {

Config::Config(const std::string& path_or_json, std::optional<std::int64_t> hidden_size) {
  config::DeepSpeedConfig resolved =
      config::resolve_deepspeed(path_or_json, {.world_size = join().size, .hidden_size = hidden_size});
  if (!worker::attach_to_job()) {
    const std::string ignored = "ignored, as it needs `shardrun run`: ";
    if (!resolved.tensorboard_dir.empty()) resolved.notes.push_back(ignored + "tensorboard");
    if (resolved.steps_per_print > 0) resolved.notes.push_back(ignored + "steps_per_print");
  }
  resolved_ = std::make_shared<config::DeepSpeedConfig>(std::move(resolved));
}

int Config::stage() const { return resolved_->engine.zero.stage; }

c10::ScalarType Config::dtype() const { return zero::compute_type(resolved_->engine.precision); }

std::int64_t Config::micro_batch() const { return resolved_->batch.micro; }

std::int64_t Config::accumulation_steps() const {
  const std::int64_t samples_in_a_pass = micro_batch() * join().size;
  return (global_batch() + samples_in_a_pass - 1) / samples_in_a_pass;
}

std::int64_t Config::global_batch() const { return resolved_->batch.global; }

std::optional<OptimizerConfig> Config::optimizer() const {
  return resolved_->has_optimizer ? std::optional(resolved_->engine.optimizer) : std::nullopt;
}

bool Config::has_scheduler() const { return resolved_->has_scheduler; }

bool Config::drop_last() const { return resolved_->drop_last; }

const std::vector<std::string>& Config::notes() const { return resolved_->notes; }

}  // namespace shardrun
