#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <span>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "runtime/base/error.h"
#include "worker/rank/device.h"
#include "worker/train/gradient_step.h"

namespace shardrun::worker {
namespace {

constexpr int kStepsToCompare = 3;

/// Both sides run the same operators on the same values, so only the order of fp32 sums differs. In 16
/// bits that can flip a last bit.
double tolerance(config::Precision precision) {
  if (precision == config::Precision::kFp32) return 1e-4;
  return precision == config::Precision::kBf16 ? 0x1p-8 : 0x1p-11;
}

/// Lets a test show that verify fails: the first rank's gradient of the named parameter grows by a tenth.
void corrupt_if_asked(const TrainingRank& rank) {
  const char* name = std::getenv("SHARDRUN_CORRUPT_GRADIENT");
  if (name == nullptr || !rank.leads()) return;
  for (const models::Parameter& parameter : rank.workload.model->parameters()) {
    if (parameter.name == name && parameter.tensor.requires_grad())
      parameter.tensor.register_hook([](const at::Tensor& grad) { return grad.mul(1.1); });
  }
}

/// Puts one parameter together from the ranks that own its parts. `owned` is this rank's state.
at::Tensor assemble(TrainingRank& rank, const std::vector<StateRange>& owned,
                    const models::Parameter& parameter, const StateReader& read, const std::string& slot) {
  const auto found = std::ranges::find(owned, parameter.name, &StateRange::parameter);
  std::vector<std::int64_t> numels(rank.world_size());
  numels[rank.index()] = found == owned.end() ? 0 : found->numel;
  rank.collectives->all_reduce(std::span(numels), comm::Reduction::kSum);
  const std::int64_t longest = std::max<std::int64_t>(std::ranges::max(numels), 1);

  const at::Tensor mine = at::zeros({longest}, at::kFloat);
  if (found != owned.end()) {
    read({found->parameter, slot, found->begin, found->numel},
         std::span(mine.data_ptr<float>(), found->numel));
  }
  const at::TensorOptions options = at::TensorOptions(at::kFloat).device(rank.device);
  const at::Tensor all = at::empty({rank.world_size() * longest}, options);
  rank.collectives->all_gather(mine.to(rank.device), all)->wait();

  const at::Tensor result = at::empty({parameter.tensor.numel()}, options);
  std::int64_t begin = 0;
  for (std::int64_t owner = 0; owner < std::ssize(numels); begin += numels[owner++]) {
    result.narrow(0, begin, numels[owner]).copy_(all.narrow(0, owner * longest, numels[owner]));
  }
  return result.view(parameter.tensor.sizes());
}

/// The step's unscaled gradient by parameter, from every micro-batch in turn, with no engine.
std::vector<at::Tensor> plain_gradient(TrainingRank& rank, models::Model& model, std::int64_t step,
                                       std::int64_t loss_terms) {
  const double scale = rank.engine->counters().loss_scaler.scale;
  const double weight = 1.0 / static_cast<double>(std::max<std::int64_t>(loss_terms, 1));
  model.expect_loss_weight(weight * scale);
  std::vector<at::Tensor> sums;
  for (const models::Parameter& parameter : model.parameters()) {
    sums.push_back(at::zeros(parameter.tensor.sizes(), parameter.tensor.options().dtype(at::kFloat)));
  }
  const std::vector<MicroBatch> all = micro_batches(rank.workload, step, 0, 1);
  for (std::int64_t j = 0; j < std::ssize(all); ++j) {
    seed_dropout(rank.device, all[j].dropout_seed);
    const at::Tensor loss = model.forward(all[j].batch, /*training=*/true).loss_sum;
    loss.backward(at::full(loss.sizes(), weight * scale, loss.options()));
    for (std::size_t i = 0; i < sums.size(); ++i) {
      const at::Tensor gradient = std::exchange(model.parameters()[i].tensor.mutable_grad(), {});
      if (gradient.defined()) sums[i].add_(gradient.to(at::kFloat), 1 / scale);
    }
    rank.control.progress("repeating the step unsharded", j + 1, std::ssize(all));
  }
  return sums;
}

double norm(const at::Tensor& tensor) { return tensor.to(at::kDouble).norm().item<double>(); }

/// Compares the gradient in the engine with the plain one. Only rank 0 has a `reference`, and only it
/// gets the plain gradient's norm back.
double compare(TrainingRank& rank, models::Model* reference, std::int64_t step, const StepTotals& totals) {
  const double loss = totals.loss.total(*rank.collectives);
  const std::vector<StateRange> owned = rank.engine->owned_state();
  const std::vector<models::Parameter>& parameters = rank.workload.model->parameters();
  const StateReader read_state = std::bind_front(&zero::Engine::read_state, rank.engine.get());
  const StateReader read_gradient = std::bind_front(&zero::Engine::read_gradient, rank.engine.get());

  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor master = assemble(rank, owned, parameters[i], read_state, kMasterSlot);
    if (reference != nullptr)
      reference->parameters()[i].tensor.set_data(master.to(parameters[i].tensor.dtype()));
  }
  std::vector<at::Tensor> expected;
  if (reference != nullptr) expected = plain_gradient(rank, *reference, step, totals.loss_terms);
  double total = 0;
  for (const at::Tensor& gradient : expected) total = std::hypot(total, norm(gradient));

  const double limit = tolerance(rank.job().engine.precision);
  double worst = 0;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].tensor.requires_grad()) continue;
    const at::Tensor actual = assemble(rank, owned, parameters[i], read_gradient, kGradientSlot);
    if (reference == nullptr || !std::isfinite(total)) continue;
    // Some gradients, such as the bias of attention's keys, are nothing but rounding.
    const double difference =
        norm(actual.sub(expected[i])) / std::max({norm(expected[i]), 1e-6 * total, 1e-30});
    if (!(difference <= limit)) {
      throw Error(
          "the sharded gradient of {} at step {} differs from the unsharded one by {:.2g} of its norm, "
          "where {:.2g} is allowed. Do not train with these settings",
          parameters[i].name, step, difference, limit);
    }
    worst = std::max(worst, difference);
  }
  if (reference == nullptr || !std::isfinite(total)) return total;
  rank.control.note(
      fmt::format("step {}: loss {:.5g}, gradient norm {:.5g}; largest difference {:.2g} (limit {:.2g})",
                  step, loss, total, worst, limit));
  return total;
}

/// The norm is summed apart from the gradient, and decides clipping and skipping.
void compare_norms(const zero::StepResult& result, double expected, std::int64_t step, double limit) {
  if (result.skipped ? !std::isfinite(expected)
                     : std::abs(result.grad_norm - expected) <= limit * result.grad_norm)
    return;
  throw Error(
      "the sharded gradient's norm at step {} is {}, and the unsharded one's {}. Do not train with these "
      "settings",
      step, result.grad_norm, expected);
}

}  // namespace

void verify(TrainingRank& rank) {
  const Workload& workload = rank.workload;
  if (!workload.data.train) throw InputError("verify compares gradients, so the job needs a train_file");
  std::unique_ptr<models::Model> reference;
  if (rank.leads()) reference = workload.build_model(rank.device, /*gradient_checkpointing=*/false);
  corrupt_if_asked(rank);

  // Steps that overflow in fp16 do not count; the engine gives up if they never end.
  for (std::int64_t step = 1; rank.engine->counters().applied_steps < kStepsToCompare; ++step) {
    const StepTotals totals = compute_gradient(rank, step);
    const double expected_norm = compare(rank, reference.get(), step, totals);
    rank.control.enter(Phase::kOptimizer, step);
    const zero::StepResult result = rank.engine->step(rank.scheduled_groups());
    if (reference) compare_norms(result, expected_norm, step, tolerance(rank.job().engine.precision));
  }
  if (!rank.leads()) return;
  const auto trained = std::ranges::count_if(
      workload.model->parameters(), [](const models::Parameter& one) { return one.tensor.requires_grad(); });
  rank.control.note(
      fmt::format("verified: sharded and unsharded gradients agree for all {} parameters over {} steps",
                  trained, kStepsToCompare));
}

}  // namespace shardrun::worker
