#include "runtime/zero/engine_parts.h"

#include <unordered_set>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/offload/pinning.h"
#include "runtime/zero/gradients/unit_sums.h"
#include "runtime/zero/rounds/plain_mode.h"
#include "runtime/zero/state/bf16_array.h"
#include "runtime/zero/state/row_selection.h"

namespace shardrun::zero {
namespace {

using config::Offload;

void check(const std::vector<Parameter>& parameters, c10::ScalarType dtype, c10::Device device) {
  if (parameters.empty()) throw InputError("the model has no parameters to train");
  std::unordered_set<const c10::StorageImpl*> storages;
  std::unordered_set<std::string> names;
  for (const auto& [name, tensor, group, has_state, in_head] : parameters) {
    if (tensor.scalar_type() != (tensor.is_complex() ? at::kComplexFloat : dtype) ||
        tensor.device() != device) {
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
  }
}

}  // namespace

/// Passes a model's DirectAccess calls for one parameter on to the Weights and the Gradients.
class Engine::Parts::ParameterAccess final : public DirectAccess {
 public:
  ParameterAccess(Parts& parts, int parameter) : parts_(parts), parameter_(parameter) {}

  bool has_rows() const override { return RowSelection::suits(parts_.context, parameter_, 0); }

  at::Tensor fetch_rows(std::span<const std::int64_t> rows) override {
    return parts_.weights->fetch_rows(parameter_, rows);
  }

  bool add_gradient_rows(std::span<const std::int64_t> rows, const at::Tensor& values) override {
    return takes_gradient() && parts_.gradients->add_rows(parameter_, rows, values);
  }

  at::Tensor gradient_buffer() override {
    if (!takes_gradient()) return {};
    const PlainMode plain;
    const at::Tensor flat = parts_.gradients->buffer_for(parameter_);
    return flat.defined() ? flat.view(parts_.context.parameters[parameter_].tensor.sizes()) : flat;
  }

 private:
  bool takes_gradient() const {
    return parts_.in_backward && parts_.pass_scale == parts_.scaler.scale() &&
           !parts_.context.layout.frozen(parameter_) &&
           !parts_.context.parameters[parameter_].tensor.is_complex() &&
           parts_.hooks.at(parameter_).is_only_reader();
  }

  Parts& parts_;
  int parameter_;
};

Engine::Parts::Parts(std::vector<Parameter> parameters, config::EngineConfig engine_config, Rounds& rounds,
                     c10::Device device, EngineOptions engine_options)
    : config(std::move(engine_config)),
      options(std::move(engine_options)),
      context(make_context(std::move(parameters), rounds, device)),
      scaler(config.loss_scale, config.precision),
      filled(context.parameters.size()),
      arrays{.context = context,
             .moments = Moments(context, config.optimizer),
             .optimizer_device =
                 config.zero.offload_optimizer == Offload::kNone ? device : c10::Device(c10::kCPU)} {
  for (int i = 0; i < std::ssize(context.parameters); ++i) {
    storages.emplace_back(context, i, weights, access_.emplace_back(*this, i),
                          [this, i] { return shards->gather(i, std::string(kMasterSlot)); });
  }
  make_state();
  optimizer.emplace(context, config, arrays);
  shards.emplace(context, arrays, *gradients);
  announce_scale();
  index_parameters();

  hook_parameters();
  counters.updates.resize(context.parameters.size());
}

void Engine::Parts::hook_parameters() {
  for (int i = 0; i < std::ssize(context.parameters); ++i) {
    const Parameter& parameter = context.parameters[i];
    if (!parameter.tensor.requires_grad() && context.layout.frozen(i)) continue;
    hooks.try_emplace(i, parameter.tensor,
                      [this, i](const at::Tensor& gradient) { take_gradient(i, gradient); });
  }
}

void Engine::Parts::index_parameters() {
  index_of.clear();
  for (const Parameter& parameter : context.parameters) index_of.emplace(parameter.name, index_of.size());
}

Engine::Parts::~Parts() {
  try {
    context.staging.finish_copies();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a failed device fails its next call too.
  }
}

Context Engine::Parts::make_context(std::vector<Parameter> parameters, Rounds& rounds, c10::Device device) {
  const c10::ScalarType dtype = compute_type(config.precision);
  check(parameters, dtype, device);
  std::vector<std::int64_t> numels;
  std::vector<bool> frozen;
  std::vector<bool> fp32;
  for (const Parameter& parameter : parameters) {
    numels.push_back(parameter.numel());
    frozen.push_back(parameter.frozen());
    fp32.push_back(parameter.tensor.is_complex());
  }
  comm::Collectives& collectives = rounds.collectives();
  const Share shard{.index = collectives.rank(), .count = collectives.world_size()};
  return {.parameters = std::move(parameters),
          .collectives = collectives,
          .device = device,
          .dtype = dtype,
          .layout = Layout(numels, config.zero, shard.count, !device.is_cpu(), frozen, fp32),
          .shard = shard,
          .owned = config.zero.stage == 0 ? Share{} : shard,
          .rounds =
              Rounds::Participant(rounds, {.gather = [this](int unit) { weights->gather(unit); },
                                           .gather_rows = [this](int unit) { weights->gather_rows(unit); },
                                           .reduce = [this](int unit) { gradients->reduce(unit); },
                                           .reduce_rows = [this](int unit) { gradients->reduce_rows(unit); },
                                           .end_pass = [this] { weights->end_pass(); },
                                           .write = [this](int parameter) { serve_write(parameter); },
                                           .read = [this](int request) { shards->serve(request); }}),
          .staging = Staging(device)};
}

void Engine::Parts::make_state() {
  offload::Pinner pinner(context.device, options.progress, options.notify);
  const auto allocate = [&](Offload tier, const std::string& nvme_path, c10::ScalarType dtype,
                            std::int64_t numel) {
    const bool pinned = tier != Offload::kNone && !context.device.is_cpu();
    if (tier == Offload::kNvme && numel > 0) return offload::on_disk(numel, dtype, nvme_path, pinned);
    return offload::in_memory(numel, dtype, tier == Offload::kNone ? context.device : c10::kCPU,
                              pinned ? &pinner : nullptr);
  };
  const auto make = [&](Offload tier, const std::string& nvme_path, c10::ScalarType dtype,
                        bool frozen = false) {
    const Layout& layout = context.layout;
    return allocate(tier, nvme_path, dtype,
                    (frozen ? layout.frozen_numel() : layout.numel()) / context.owned.count);
  };
  const auto keep = [&](auto array) {
    auto* kept = array.get();
    owned_arrays.push_back(std::move(array));
    return kept;
  };

  const config::ZeroConfig& zero = config.zero;
  const Tiers tiers = tiers_for(config);
  const std::string& path = zero.optimizer_nvme_path;
  const std::string& master_path = zero.offload_optimizer == Offload::kNone ? zero.param_nvme_path : path;
  if (tiers.master) arrays.master = keep(make(*tiers.master, master_path, at::kFloat));
  if (tiers.compute) arrays.compute = keep(make(*tiers.compute, zero.param_nvme_path, context.dtype));
  arrays.moments.allocate([&](std::int64_t numel, c10::ScalarType dtype) {
    return keep(allocate(tiers.moments, path, dtype, numel));
  });

  if (zero.stage == 3) {
    arrays.frozen = keep(make(zero.offload_param, zero.param_nvme_path, context.dtype, /*frozen=*/true));
    weights = make_sharded_weights(context, zero, storages, arrays);
  } else {
    FullArray* training = keep(std::make_unique<FullArray>(context, context.dtype, /*frozen=*/false));
    FullArray* frozen = keep(std::make_unique<FullArray>(context, context.dtype, /*frozen=*/true));
    (tiers.master ? arrays.compute : arrays.master) = training;
    arrays.frozen = frozen;
    weights = make_replicated_weights(context, storages, arrays, *training, *frozen);
  }
  if (!tiers.gradient) {
    gradients = make_replicated_gradients(context);
  } else if (tiers.bf16_sums) {
    gradients = make_sharded_gradients(
        context, std::make_unique<Bf16Array>(make(Offload::kNone, path, at::kBFloat16)));
  } else if (context.device.is_cpu() && tiers.gradient != Offload::kNvme) {
    gradients = make_sharded_gradients(context, std::make_unique<UnitSums>(context));
  } else {
    // A GPU's sums stay in place, since several streams use them, and pinning host memory is slow.
    gradients = make_sharded_gradients(context, make(*tiers.gradient, path, at::kFloat));
  }
  arrays.gradient = &gradients->sums();
}

void Engine::Parts::take_gradient(int parameter, const at::Tensor& gradient) {
  if (context.layout.frozen(parameter)) return shards->note_discarded(parameter);
  const std::string& name = context.parameters[parameter].name;
  if (storages[parameter].reshaped())
    throw Error(
        "the parameter {} changed its shape after the engine was made; put a new parameter in its place",
        name);
  const Rounds& rounds = context.rounds.all();
  if (!in_backward && options.on_plain_backward) options.on_plain_backward(name);
  // The backward pass may be another engine's, whose loss scale must be exchanged for this one's.
  const double factor = scaler.scale() / (rounds.backward() ? rounds.loss_scale() : 1);
  // A gradient that is a view of a parameter is copied, since the parameter may be evicted.
  const at::Tensor own =
      factor != 1 || ManagedStorage::of(gradient) != nullptr ? gradient.mul(factor) : gradient;
  const PlainMode plain;
  gradients->add(parameter, own);
}

void Engine::Parts::serve_write(int parameter) {
  merge(storages[parameter].take_change(), context.layout.placements()[parameter].numel, context.collectives,
        context.device, [&](const Change& change) { apply(parameter, kMasterSlot, change); });
  filled[parameter] = true;
}

void Engine::Parts::apply(int parameter, const std::string& slot, const Change& change) {
  context.release_state();
  if (slot == kMasterSlot) {
    // The gathered copy comes first, because local() waits for any gather that is still reading the arrays.
    if (const at::Tensor local = weights->local(parameter); local.defined()) change.apply(0, local);
    filled[parameter] = true;
  }
  arrays.write(parameter, slot, change);
}

}  // namespace shardrun::zero
