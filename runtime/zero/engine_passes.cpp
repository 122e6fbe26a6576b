// The forward and backward passes of Engine.

#include <algorithm>
#include <cmath>
#include <limits>

#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>

#include "runtime/zero/dispatch/engine_lock.h"
#include "runtime/zero/engine_parts.h"
#include "runtime/zero/rounds/plain_mode.h"

namespace shardrun::zero {
namespace {

/// The loss scale of a pass that may reach these engines. It must not overflow in any of them.
double common_scale(std::span<Engine* const> engines) {
  double scale = std::numeric_limits<double>::infinity();
  for (const Engine* engine : engines) {
    if (engine->config().precision == config::Precision::kFp16)
      scale = std::min(scale, engine->counters().loss_scaler.scale);
  }
  return std::isfinite(scale) ? scale : 1;
}

}  // namespace

void Engine::run_backward(std::span<Engine* const> engines, const Engine* owner, bool last_of_step,
                          double scale, const std::function<void()>& run) {
  Rounds& rounds = engines.front()->parts_->context.rounds.all();
  rounds.set_loss_scale(scale);
  const auto over = c10::make_scope_exit([&] {
    rounds.set_loss_scale(0);
    for (const Engine* engine : engines) {
      engine->parts_->in_backward = false;
      engine->parts_->gradients->abandon_backward();
    }
  });
  for (const Engine* engine : engines) {
    Parts& parts = *engine->parts_;
    for (auto& [parameter, hook] : parts.hooks) hook.renew();
    // Without an owner to say so, the last pass is expected where it was in the step before.
    const bool last =
        owner != nullptr ? last_of_step : parts.gradients->passes() + 1 >= parts.gradients->passes_before();
    parts.gradients->begin_backward(last, parts.options.has_readers);
    parts.arrays.displaced.note_pass();
    parts.in_backward = true;
    parts.pass_scale = scale;
  }
  {
    const LentEngineLock lent;
    run();
  }

  // Only a pass that concerns an engine waits for other ranks.
  const Engine* ended = owner;
  for (const Engine* engine : engines) {
    if (engine != owner && !engine->reached()) continue;
    engine->parts_->gradients->end_backward();
    if (ended == nullptr) ended = engine;
  }
  if (ended != nullptr) ended->parts_->context.rounds.end_pass();
  for (const Engine* engine : engines) {
    if (engine == owner || engine->reached()) engine->parts_->shards->end_backward();
  }
}

void Engine::backward(const at::Tensor& loss, double weight, bool last_of_step, bool retain_graph,
                      std::span<Engine* const> others) {
  std::vector<Engine*> engines{this};
  std::vector<Engine*> expected{this};
  for (Engine* other : others) {
    engines.push_back(other);
    if (!parts_->others_reached || parts_->others_reached->contains(other)) expected.push_back(other);
  }
  const double scale = common_scale(expected);
  run_backward(engines, this, last_of_step, scale, [&] {
    if (!loss.defined() || !loss.requires_grad()) return;
    const at::Tensor wide = loss.to(at::kFloat);
    wide.backward(at::full(wide.sizes(), weight * scale, wide.options()), retain_graph);
  });
  std::set<const Engine*>& reached =
      parts_->others_reached ? *parts_->others_reached : parts_->others_reached.emplace();
  for (const Engine* other : others) {
    if (other->reached()) reached.insert(other);
  }
}

void Engine::plain_backward(std::span<Engine* const> engines, bool scaled,
                            const std::function<void(double scale)>& run) {
  if (engines.empty()) return run(1);
  const double scale = scaled ? common_scale(engines) : 1;
  run_backward(engines, nullptr, /*last_of_step=*/false, scale, [&] { run(scale); });
}

bool Engine::reached() const { return parts_->gradients->reached(); }

void Engine::end_forward() { parts_->context.rounds.end_pass(); }

void Engine::add_gradients(std::span<const at::Tensor> gradients) {
  const PlainMode plain;
  for (int i = 0; i < std::ssize(gradients); ++i) {
    if (gradients[i].defined() && !frozen(i))
      parts_->gradients->add(i, gradients[i].mul(parts_->scaler.scale() / parts_->pass_scale));
  }
  parts_->gradients->flush();
  barrier(Barrier::kRebuild);
}

}  // namespace shardrun::zero
