#include "runtime/zero/engine.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "runtime/base/error.h"
#include "runtime/zero/pager.h"
#include "runtime/zero/replicated.h"
#include "runtime/zero/sharded_optimizer.h"
#include "runtime/zero/tiers.h"

namespace shardrun::zero {
namespace {

using config::Offload;
using ArrayPointer = std::unique_ptr<offload::StateArray>;

/// Checks the parameters, and returns their sizes.
std::vector<std::int64_t> checked_numels(const std::vector<Parameter>& parameters, c10::ScalarType dtype,
                                         c10::Device device) {
  if (parameters.empty()) throw InputError("the model has no parameters to train");
  std::vector<std::int64_t> numels;
  std::unordered_set<const c10::StorageImpl*> storages;
  std::unordered_set<std::string> names;
  for (const auto& [name, tensor, group] : parameters) {
    if (tensor.scalar_type() != dtype || tensor.device() != device) {
      throw InputError("the parameter {} is {} on {}, but the engine computes in {} on {}", name,
                       c10::toString(tensor.scalar_type()), tensor.device().str(), c10::toString(dtype),
                       device.str());
    }
    if (!tensor.is_leaf() || !tensor.is_contiguous() || tensor.storage_offset() != 0 ||
        !storages.insert(tensor.storage().unsafeGetStorageImpl()).second) {
      throw InputError(
          "the parameter {} must be a contiguous leaf with its own storage; give tied weights once", name);
    }
    if (!names.insert(name).second) throw InputError("two parameters are named {}", name);
    numels.push_back(tensor.numel());
  }
  return numels;
}

/// Hands a parameter's gradient on as soon as autograd has it, for as long as it exists.
class GradientHook {
 public:
  GradientHook(const at::Tensor& parameter, int index, Gradients& gradients)
      : accumulator_(torch::autograd::impl::grad_accumulator(parameter)) {
    using torch::autograd::variable_list;
    key_ = accumulator_->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [parameter, index, &gradients](const variable_list& outputs, const variable_list& /*inputs*/) {
          const at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
          if (gradient.defined()) gradients.add(index, gradient);
          return outputs;
        }));
  }
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook() { accumulator_->del_post_hook(key_); }

 private:
  /// A parameter holds its accumulator only weakly.
  decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>())) accumulator_;
  std::uintptr_t key_ = 0;
};

}  // namespace

c10::ScalarType compute_type(config::Precision precision) {
  if (precision == config::Precision::kFp32) return at::kFloat;
  return precision == config::Precision::kBf16 ? at::kBFloat16 : at::kHalf;
}

/// The stage decides which parts there are, here, and nothing asks for it afterwards.
struct Engine::Parts {
  Parts(std::vector<Parameter> parameters, const std::vector<std::int64_t>& numels,
        const config::EngineConfig& engine_config, comm::Collectives& collectives, c10::Device device)
      : config(engine_config),
        context(make_context(std::move(parameters), numels, collectives, device)),
        scaler(config.loss_scale, config.precision) {
    const Tiers tiers = tiers_for(config);
    const std::string& path = config.zero.optimizer_nvme_path;
    const std::string& param_path = config.zero.param_nvme_path;
    const bool optimizer_offloaded = config.zero.offload_optimizer != Offload::kNone;

    OptimizerArrays state;
    if (tiers.master) state.master = keep(make_array(*tiers.master, optimizer_offloaded ? path : param_path));
    if (tiers.compute) state.compute = keep(make_array(*tiers.compute, param_path, context.dtype));
    state.moments.resize(optim::moment_names(config.optimizer).size());
    for (offload::StateArray*& moment : state.moments) moment = keep(make_array(tiers.moments, path));

    if (config.zero.stage == 3) {
      weights = make_pager(context, config.zero, tiers.compute ? *state.compute : *state.master);
    } else {
      auto full = std::make_unique<FullArray>(context, context.dtype);
      weights = make_replicated_weights(context, *full);
      (tiers.master ? state.compute : state.master) = keep(std::move(full));
    }
    gradients = tiers.gradient ? make_sharded_gradients(context, make_array(*tiers.gradient, path))
                               : make_replicated_gradients(context);
    state.gradient = &gradients->sums();
    optimizer.emplace(context, config, std::move(state));

    counters.updates.resize(numels.size());
    for (int i = 0; i < std::ssize(numels); ++i) {
      const Parameter& parameter = context.parameters[i];
      index_of[parameter.name] = i;
      if (parameter.tensor.requires_grad()) hooks.emplace_back(parameter.tensor, i, *gradients);
    }
  }

  Context make_context(std::vector<Parameter> parameters, const std::vector<std::int64_t>& numels,
                       comm::Collectives& collectives, c10::Device device) {
    Layout layout(numels, config.zero, collectives.world_size(), !device.is_cpu());
    const int unit_count = layout.unit_count();
    const Share shard{.index = collectives.rank(), .count = collectives.world_size()};
    return {.parameters = std::move(parameters),
            .collectives = collectives,
            .device = device,
            .dtype = compute_type(config.precision),
            .layout = std::move(layout),
            .shard = shard,
            .owned = config.zero.stage == 0 ? Share{} : shard,
            .rounds = Rounds(collectives, unit_count,
                             {.gather = [this](int unit) { weights->gather(unit); },
                              .reduce = [this](int unit) { gradients->reduce(unit); }}),
            .staging = Staging(device)};
  }

  ArrayPointer make_array(Offload tier, const std::string& nvme_path,
                          c10::ScalarType dtype = at::kFloat) const {
    const std::int64_t numel = context.layout.numel() / context.owned.count;
    const bool pinned = tier != Offload::kNone && !context.device.is_cpu();
    if (tier == Offload::kNvme) return offload::on_disk(numel, dtype, nvme_path, pinned);
    return offload::in_memory(numel, dtype, tier == Offload::kNone ? context.device : c10::kCPU, pinned);
  }

  offload::StateArray* keep(ArrayPointer array) { return arrays.emplace_back(std::move(array)).get(); }

  void end_pass() {
    context.rounds.end_pass();
    weights->end_pass();
  }

  [[noreturn]] void give_up(const std::string& symptom, std::span<const std::int64_t> counts) {
    const std::vector<double> squares = optimizer->gradient_squares(counts);
    // Where every part is finite and only their sum is not, the largest is to blame.
    const auto culprit = std::ranges::max_element(
        squares, {}, [](double x) { return std::isfinite(x) ? x : std::numeric_limits<double>::infinity(); });
    const bool fp16 = config.precision == config::Precision::kFp16;
    throw Error("{}; the first parameter with a non-finite gradient is {}. Lower the learning rate{}",
                symptom, context.parameters[culprit - squares.begin()].name,
                fp16 ? ", or train in bf16" : ", and check the weights and the data");
  }

  config::EngineConfig config;
  Context context;
  optim::LossScaler scaler;
  Counters counters;
  std::unordered_map<std::string, int> index_of;
  std::vector<ArrayPointer> arrays;
  std::unique_ptr<Weights> weights;
  std::unique_ptr<Gradients> gradients;
  std::optional<ShardedOptimizer> optimizer;
  std::deque<GradientHook> hooks;
};

Engine::Engine(std::vector<Parameter> parameters, const config::EngineConfig& config,
               comm::Collectives& collectives, c10::Device device) {
  const std::vector<std::int64_t> numels = checked_numels(parameters, compute_type(config.precision), device);
  parts_ = std::make_unique<Parts>(std::move(parameters), numels, config, collectives, device);
}

Engine::~Engine() = default;

void Engine::backward(const at::Tensor& loss, double weight, bool last_of_step) {
  parts_->context.rounds.begin_backward();
  parts_->gradients->begin_backward(last_of_step);
  if (loss.defined() && loss.requires_grad()) {
    const at::Tensor wide = loss.to(at::kFloat);
    wide.backward(at::full(wide.sizes(), weight * parts_->scaler.scale(), wide.options()));
  }
  parts_->gradients->end_backward();
  parts_->end_pass();
}

void Engine::end_forward() { parts_->end_pass(); }

StepResult Engine::step(std::span<const config::OptimizerConfig> groups) {
  Parts& parts = *parts_;
  Counters& counters = parts.counters;
  parts.weights->before_update();

  // One exchange: who used which parameter, then the sum of squares.
  std::vector<double> sums(counters.updates.size() + 1);
  for (int i = 0; i < std::ssize(counters.updates); ++i) sums[i] = parts.gradients->used(i) ? 1 : 0;
  sums.back() = parts.gradients->finish();
  parts.context.collectives.all_reduce(std::span(sums), comm::Reduction::kSum);
  std::vector<std::int64_t> counts(counters.updates.size());
  for (std::size_t i = 0; i < counts.size(); ++i) counts[i] = sums[i] > 0 ? counters.updates[i] + 1 : 0;

  const double scale = parts.scaler.scale();
  const double norm = std::sqrt(sums.back()) / scale;
  const bool skipped = !std::isfinite(norm);
  if (!parts.scaler.update(skipped)) {
    parts.give_up(fmt::format("gradients overflow even at the smallest loss scale, {}", scale), counts);
  }
  if (skipped) {
    ++counters.skipped_steps;
    if (++counters.skipped_in_a_row >= parts.config.max_skipped_steps) {
      parts.give_up(fmt::format("{} steps in a row were skipped", counters.skipped_in_a_row), counts);
    }
  } else {
    const double limit = parts.config.max_grad_norm;
    const double clip = limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1.0;
    parts.optimizer->update(groups, counts, static_cast<float>(clip / scale));
    parts.weights->after_update();
    for (std::size_t i = 0; i < counts.size(); ++i) counters.updates[i] += counts[i] > 0 ? 1 : 0;
    ++counters.applied_steps;
    counters.skipped_in_a_row = 0;
  }
  parts.gradients->reset();
  return {.grad_norm = norm, .loss_scale = scale, .skipped = skipped};
}

std::vector<StateRange> Engine::owned_state() const {
  const Context& context = parts_->context;
  std::vector<std::string> slots = parts_->optimizer->moment_names();
  slots.insert(slots.begin(), kMasterSlot);
  std::vector<StateRange> ranges;
  for (const std::string& slot : slots) {
    for (int i = 0; i < std::ssize(context.parameters); ++i) {
      const Piece piece = context.layout.piece(i, context.shard);
      if (piece.numel > 0) ranges.push_back({context.parameters[i].name, slot, piece.begin, piece.numel});
    }
  }
  return ranges;
}

void Engine::read_state(const StateRange& range, std::span<float> out) const {
  const Context& context = parts_->context;
  const Piece piece = context.layout.piece(parts_->index_of.at(range.parameter), context.owned);
  TORCH_CHECK(range.begin >= piece.begin && range.begin + range.numel <= piece.begin + piece.numel,
              "this rank does not own that range of ", range.parameter);
  offload::StateArray& array = parts_->optimizer->array(range.slot);
  for (std::int64_t done = 0; done < range.numel; done += ShardedOptimizer::kChunkNumel) {
    const std::int64_t numel = std::min(ShardedOptimizer::kChunkNumel, range.numel - done);
    const at::Tensor values = array.load({piece.position + range.begin - piece.begin + done, numel});
    if (values.is_cpu()) {
      // copy_ would start a second team of threads.
      std::copy_n(values.const_data_ptr<float>(), numel, out.data() + done);
    } else {
      // It blocks this thread, but must not hold up the kernels that the training thread enqueues.
      parts_->context.staging.on_copy_stream(
          [&] { at::from_blob(out.data() + done, {numel}, at::kFloat).copy_(values); });
    }
  }
}

void Engine::read_gradient(const StateRange& range, std::span<float> out) {
  parts_->gradients->finish();
  const int unit = parts_->context.layout.placements()[parts_->index_of.at(range.parameter)].unit;
  if (!parts_->gradients->reduced(unit)) {
    std::ranges::fill(out, 0.0F);
    return;
  }
  read_state({range.parameter, kGradientSlot, range.begin, range.numel}, out);
  const auto scale = static_cast<float>(parts_->scaler.scale());
  for (float& value : out) value /= scale;
}

void Engine::load_state(const StateReader& read, bool with_moments, const Progress& progress) {
  parts_->weights->before_update();
  parts_->optimizer->load(read, with_moments, progress);
  parts_->weights->after_update();
}

Counters Engine::counters() const {
  Counters counters = parts_->counters;
  counters.loss_scaler = parts_->scaler.state();
  return counters;
}

void Engine::restore(const Counters& counters) {
  TORCH_CHECK(counters.updates.size() == parts_->counters.updates.size(),
              "the counters are of another model");
  parts_->counters = counters;
  parts_->scaler.restore(counters.loss_scaler);
}

}  // namespace shardrun::zero
