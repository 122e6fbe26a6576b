// The optimizer's step of Engine.

#include <algorithm>
#include <cmath>
#include <limits>

#include <c10/util/ScopeExit.h>

#include "runtime/zero/engine_parts.h"
#include "runtime/zero/rounds/plain_mode.h"

namespace shardrun::zero {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double clipping_factor(double norm, double limit) {
  return limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1.0;
}

}  // namespace

void Engine::give_up(const std::string& symptom) {
  const std::vector<double> squares = shards().gradient_squares();
  // Where every part is finite and only their sum is not, the largest is to blame.
  const auto culprit =
      std::ranges::max_element(squares, {}, [](double x) { return std::isfinite(x) ? x : kInfinity; });
  const bool fp16 = config().precision == config::Precision::kFp16;
  throw DivergenceError("{}; the first parameter with a non-finite gradient is {}. Lower the learning rate{}",
                        symptom, parameters()[culprit - squares.begin()].name,
                        fp16 ? ", or train in bf16" : ", and check the weights and the data");
}

void Engine::check_before_step() const {
  for (int i = 0; i < std::ssize(parameters()); ++i) {
    parts_->storages[i].check_not_held();
    if (!parameters()[i].tensor.grad().defined()) continue;
    if (!frozen(i)) {
      throw Error(
          "the parameter {} has a gradient that did not come from the engine's backward(); to change one, "
          "use a hook on the parameter",
          parameters()[i].name);
    }
    throw Error(
        "the parameter {} has a gradient, but was frozen when the engine was made and so has no optimizer "
        "state. Make a new engine, or freeze it only after making one",
        parameters()[i].name);
  }
}

/// Returns the norm of the chosen parameters' gradient, which is the same on every rank, and notes which
/// parameters have one.
double Engine::measure_gradient(const std::vector<bool>& chosen) {
  Parts& parts = *parts_;
  check_before_step();
  parts.context.release_state();
  parts.gradients->flush();
  barrier(Barrier::kStep);
  parts.weights->before_update();

  // One all-reduce tells how many ranks used each parameter, and in its last element the sum of squares.
  const auto count = std::ssize(chosen);
  std::vector<double> sums(count + 1);
  for (int i = 0; i < count; ++i) sums[i] = parts.gradients->used(i) ? 1 : 0;
  sums.back() = parts.gradients->finish();
  parts.context.collectives.all_reduce(std::span(sums), comm::Reduction::kSum);

  bool others = false;
  parts.with_gradient.assign(count, false);
  for (int i = 0; i < count; ++i) {
    parts.with_gradient[i] = sums[i] > 0;
    others = others || (sums[i] > 0 && !chosen[i]);
  }
  for (int i = 0; i < count; ++i) {
    if (chosen[i] && shards().overflowed(i)) return kInfinity;
  }
  if (!others) return std::sqrt(sums.back()) / parts.gradients->scale();
  const std::vector<double> squares = shards().gradient_squares();
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += chosen[i] ? squares[i] : 0;
  return std::sqrt(sum);
}

void Engine::count_step(bool skipped) {
  Counters& counters = parts_->counters;
  const double loss_scale = parts_->scaler.scale();
  if (!parts_->scaler.update(skipped))
    give_up(fmt::format("gradients overflow even at the smallest loss scale, {}", loss_scale));
  if (!skipped) {
    ++counters.applied_steps;
    counters.skipped_in_a_row = 0;
    return;
  }
  ++counters.skipped_steps;
  if (++counters.skipped_in_a_row >= config().max_skipped_steps)
    give_up(fmt::format("{} steps in a row were skipped", counters.skipped_in_a_row));
}

StepResult Engine::step(std::span<const config::OptimizerConfig> groups, const StepOptions& options) {
  Parts& parts = *parts_;
  std::vector<bool> grouped;
  for (const Parameter& parameter : parameters()) grouped.push_back(parameter.group != Parameter::kFrozen);
  double norm = 0;
  if (options.update) {
    parts.in_step = true;
    const auto done = c10::make_scope_exit([&] { parts.in_step = false; });
    norm = options.update();
  }
  const PlainMode plain;
  if (!options.update) norm = measure_gradient(grouped);

  // Every rank now has the same norm, and so makes the same choice between skipping and updating.
  const StepResult result{
      .grad_norm = norm, .loss_scale = parts.scaler.scale(), .skipped = !std::isfinite(norm)};
  count_step(result.skipped);
  if (!result.skipped) {
    // This numbers each parameter's update, or has 0 for one that is left alone.
    std::vector<std::int64_t> counts(grouped.size());
    for (std::size_t i = 0; i < counts.size(); ++i)
      counts[i] = grouped[i] && parts.with_gradient[i] ? ++parts.counters.updates[i] : 0;
    if (!options.update) {
      const double factor = clipping_factor(norm, config().max_grad_norm) / parts.gradients->scale();
      parts.optimizer->update(groups, counts, static_cast<float>(factor));
      parts.weights->after_update(/*frozen_too=*/false);
    }
    parts.arrays.displaced.clear();
  }

  std::vector<bool> cleared = parts.with_gradient;
  for (const int parameter : options.keep_gradients) cleared[parameter] = false;
  if (cleared == parts.with_gradient) {
    parts.gradients->reset();
  } else {
    for (int i = 0; i < std::ssize(cleared); ++i) {
      if (cleared[i]) shards().remove(i, kGradientSlot);
    }
  }
  shards().end_step();
  parts.announce_scale();
  return result;
}

double Engine::prepare_update(std::span<const int> parameters) {
  const PlainMode plain;
  std::vector<bool> chosen(this->parameters().size());
  for (const int parameter : parameters) chosen[parameter] = true;
  const double norm = measure_gradient(chosen);
  parts_->gradients->rescale(1);
  if (!parts_->in_step) {
    // No step would hear of an overflow in these gradients alone.
    if (!std::isfinite(norm) && !parts_->scaler.update(/*overflowed=*/true))
      give_up("gradients overflow even at the smallest loss scale");
    parts_->announce_scale();
    return norm;
  }
  const double factor = std::isfinite(norm) ? clipping_factor(norm, config().max_grad_norm) : 1;
  for (const int parameter : parameters) {
    if (factor < 1 && parts_->with_gradient[parameter])
      shards().store(parameter, kGradientSlot, shards().piece(parameter, kGradientSlot).mul_(factor));
  }
  return norm;
}

void Engine::publish_update() {
  const PlainMode plain;
  barrier(Barrier::kStep);
  parts_->weights->before_update();
  parts_->weights->after_update(shards().take_frozen_changed());
  parts_->arrays.displaced.clear();
}

void Engine::discard_gradient() {
  Gradients& gradients = *parts_->gradients;
  if (!gradients.empty()) {
    const PlainMode plain;
    gradients.flush();
    barrier(Barrier::kDiscard);
    gradients.finish();
    gradients.reset();
  }
  shards().end_step();
}

}  // namespace shardrun::zero
