#include "library/adoption.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include <ATen/ops/empty.h>

#include "library/first_values.h"
#include "runtime/zero/dispatch/interceptor.h"
#include "runtime/zero/dispatch/pointer_guard.h"
#include "runtime/zero/rounds/plain_mode.h"
#include "runtime/zero/shard_access.h"
#include "runtime/zero/state/changes.h"

namespace shardrun::library {
namespace {

using Parameters = std::vector<zero::Parameter>;

void check_kind(const NamedTensor& parameter) {
  const at::Tensor& tensor = parameter.tensor;
  if (tensor.is_meta()) {
    throw InputError("the parameter {} is on the meta device; put a placeholder() in its place",
                     parameter.name);
  }
  if (tensor.scalar_type() == at::kComplexDouble || tensor.layout() != c10::kStrided || !tensor.is_leaf() ||
      tensor.is_inference() || tensor.unsafeGetTensorImpl()->is_python_dispatch()) {
    throw InputError(
        "the parameter {} is not a plain, dense leaf tensor; sparse and complex128 ones, tensor subclasses "
        "and those made in inference mode are not supported",
        parameter.name);
  }
}

/// Giving each a storage of its own would untie them.
void check_apart(const Parameters& parameters) {
  std::map<std::pair<const c10::StorageImpl*, std::int64_t>, const zero::Parameter*> by_start;
  const auto refuse = [](const zero::Parameter& a, const zero::Parameter& b) {
    throw InputError(
        "the parameters {} and {} share memory but are two objects; to tie them, use one for both", a.name,
        b.name);
  };
  for (const zero::Parameter& parameter : parameters) {
    const at::Tensor& tensor = parameter.tensor;
    if (tensor.numel() == 0 || !tensor.is_non_overlapping_and_dense()) continue;
    const auto [place, fresh] =
        by_start.try_emplace({tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset()}, &parameter);
    if (!fresh) refuse(*place->second, parameter);
  }
  const auto overlap = std::ranges::adjacent_find(by_start, [](const auto& a, const auto& b) {
    return a.first.first == b.first.first && a.first.second + a.second->tensor.numel() > b.first.second;
  });
  if (overlap != by_start.end()) refuse(*overlap->second, *std::next(overlap)->second);
}

Parameters sort_out(const std::vector<NamedTensor>& given, bool trains_all, Adopted& model) {
  Parameters parameters;
  for (const NamedTensor& named : given) {
    if (!named.tensor.defined()) continue;
    if (!named.tensor.is_floating_point() && !named.tensor.is_complex()) {
      model.other_parameters.push_back(named);
      continue;
    }
    check_kind(named);
    const auto [place, fresh] =
        model.shards->by_tensor.try_emplace(named.tensor.unsafeGetTensorImpl(), parameters.size());
    if (fresh) parameters.push_back({named.name, named.tensor, trains_all ? 0 : zero::Parameter::kFrozen});
    model.names.emplace_back(named.name, place->second);
  }
  if (parameters.empty()) throw InputError("the model has no floating-point parameters");
  check_apart(parameters);
  return parameters;
}

void assign_groups(const std::vector<ParameterGroup>& groups, const std::vector<at::Tensor>& with_gradients,
                   const Shards& shards, Parameters& parameters) {
  for (const at::Tensor& tensor : with_gradients) {
    const auto found = shards.by_tensor.find(tensor.unsafeGetTensorImpl());
    if (found != shards.by_tensor.end()) parameters[found->second].has_state = true;
  }
  for (int group = 0; group < std::ssize(groups); ++group) {
    for (const at::Tensor& tensor : groups[group].parameters) {
      if (!tensor.is_floating_point() && !tensor.is_complex()) continue;
      const auto found = shards.by_tensor.find(tensor.unsafeGetTensorImpl());
      if (found == shards.by_tensor.end()) {
        throw InputError(
            "optimizer group {} has a tensor of shape {} that is not one of the model's parameters", group,
            c10::str(tensor.sizes()));
      }
      zero::Parameter& parameter = parameters[found->second];
      if (parameter.group != zero::Parameter::kFrozen && parameter.group != group) {
        throw InputError("the parameter {} is in optimizer groups {} and {}", parameter.name, parameter.group,
                         group);
      }
      parameter.group = group;
    }
  }
}

std::string describe(const Parameters& parameters, const config::EngineConfig& config) {
  const config::ZeroConfig& zero = config.zero;
  std::string text =
      fmt::format("{} {} {} {} {} {}", zero.stage, static_cast<int>(config.precision), zero.max_unit_numel,
                  zero.max_live_numel, zero.prefetch_numel, zero.persistence_threshold);
  for (const auto& [name, tensor, group, has_state, in_head] : parameters) {
    text += c10::str(name, tensor.sizes(), tensor.requires_grad(), group, has_state);
  }
  return text;
}

/// Frees the engines that every rank has abandoned, and those that have any of these parameters. Returns
/// each parameter's values, from the old masters where there are any.
std::vector<at::Tensor> clear_the_way(const Parameters& parameters) {
  Process& all = process();
  std::vector<at::Tensor> values(parameters.size());
  for (const std::shared_ptr<Shards>& old : std::vector(all.shards)) {
    std::vector<std::size_t> shared;
    std::vector<int> old_indices;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const auto found = old->by_tensor.find(parameters[i].tensor.unsafeGetTensorImpl());
      if (found == old->by_tensor.end()) continue;
      shared.push_back(i);
      old_indices.push_back(found->second);
    }
    std::int64_t abandoned = old->abandoned ? 1 : 0;
    all.collectives->all_reduce(std::span(&abandoned, 1), comm::Reduction::kMin);
    if (shared.empty() && abandoned == 0) continue;

    if (!shared.empty()) {
      const std::vector<at::Tensor> masters = old->engine->read_whole(old_indices, kMasterSlot, true);
      for (std::size_t i = 0; i < shared.size(); ++i) values[shared[i]] = masters[i];
    }
    free_shards(*old, /*keep_weights=*/!shared.empty() && shared.size() < old->by_tensor.size());
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!values[i].defined()) values[i] = parameters[i].tensor.variable_data();
  }
  return values;
}

void empty_out(const at::Tensor& parameter, const config::EngineConfig& config) {
  const c10::ScalarType dtype =
      parameter.is_complex() ? at::kComplexFloat : zero::compute_type(config.precision);
  parameter.mutable_grad().reset();
  parameter.set_data(zero::placeholder(parameter.sizes(), dtype, process().world.device));
}

void index_storages(const Parameters& parameters, Shards& shards) {
  shards.by_storage.clear();
  for (const zero::Parameter& parameter : parameters)
    shards.by_storage.emplace(parameter.tensor.storage().unsafeGetStorageImpl(), shards.by_storage.size());
}

/// Returns the parameter's index in the engine, or nothing for one that is new to it.
std::optional<int> find_present(const zero::Parameter& parameter, const Shards& shards) {
  const c10::StorageImpl* storage = parameter.tensor.storage().unsafeGetStorageImpl();
  for (const std::shared_ptr<Shards>& other : process().shards) {
    const auto found = other->by_storage.find(storage);
    if (found == other->by_storage.end()) continue;
    const zero::Parameter& holder = other->engine->parameters()[found->second];
    if (other.get() == &shards && holder.tensor.is_same(parameter.tensor)) return found->second;
    if (holder.tensor.is_same(parameter.tensor))
      throw InputError("the new parameter {} belongs to another engine; give this one a copy",
                       parameter.name);
  }
  return std::nullopt;
}

}  // namespace

std::vector<NamedTensor> Adopted::buffers() const {
  std::vector<NamedTensor> all = find_buffers ? find_buffers() : std::vector<NamedTensor>();
  std::erase_if(all, [](const NamedTensor& buffer) { return !buffer.tensor.defined(); });
  all.insert(all.end(), other_parameters.begin(), other_parameters.end());
  return all;
}

std::int64_t Adopted::steps() const {
  const zero::Counters counters = shards->engine->counters();
  return counters.applied_steps + counters.skipped_steps;
}

void Adopted::enter(worker::Phase phase, std::int64_t step) const {
  if (process().reporter == shards.get()) process().control.enter(phase, step);
}

Adopted adopt(ModelTensors model, const config::EngineConfig& config,
              const std::vector<ParameterGroup>& groups, bool trains_all, zero::EngineOptions options) {
  Process& all = process();
  Adopted adopted{.shards = std::make_shared<Shards>(), .find_buffers = std::move(model.buffers)};
  Shards& shards = *adopted.shards;
  Parameters parameters = sort_out(model.parameters, trains_all, adopted);
  assign_groups(groups, model.with_gradients, shards, parameters);
  const std::vector<NamedTensor> buffers = adopted.buffers();

  all.rounds->barrier(zero::Barrier::kCreate);
  check_same_everywhere(describe(parameters, config) + library::describe(buffers),
                        "models, optimizer groups or configurations");
  {
    const zero::PlainMode plain;
    std::vector<at::Tensor> values = clear_the_way(parameters);
    for (const zero::Parameter& parameter : parameters) empty_out(parameter.tensor, config);
    index_storages(parameters, shards);
    try {
      shards.engine = std::make_unique<zero::Engine>(parameters, config, *all.rounds, all.world.device,
                                                     std::move(options));
    } catch (const std::exception&) {
      for (std::size_t i = 0; i < parameters.size(); ++i) parameters[i].tensor.set_data(values[i]);
      throw;
    }
    all.shards.push_back(adopted.shards);
    fill(*shards.engine, std::move(values));
    for (const NamedTensor& buffer : buffers) {
      const at::Tensor agreed = copy_of_rank_zero(buffer.tensor);
      if (!agreed.is_alias_of(buffer.tensor)) buffer.tensor.copy_(agreed);
    }
  }
  zero::intercept_this_thread();
  return adopted;
}

void readopt(Adopted& adopted, ModelTensors model, const std::vector<ParameterGroup>& groups,
             const config::OptimizerConfig& optimizer) {
  Shards& shards = *adopted.shards;
  zero::Engine& engine = *shards.engine;
  engine.barrier(zero::Barrier::kRebuild);
  process().writer->wait();
  Adopted next{.shards = std::make_shared<Shards>(), .find_buffers = std::move(model.buffers)};
  Parameters parameters = sort_out(model.parameters, /*trains_all=*/false, next);
  assign_groups(groups, model.with_gradients, *next.shards, parameters);
  check_same_everywhere(describe(parameters, engine.config()), "parameters or optimizer groups");

  std::vector<at::Tensor> values(parameters.size());
  std::vector<at::Tensor> gradients(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const zero::Parameter& parameter = parameters[i];
    const std::optional<int> present = find_present(parameter, shards);
    if (present && !parameter.frozen() && engine.shards().discarded(*present)) {
      throw InputError(
          "the parameter {} joins an optimizer with a gradient that was not kept; add it before backward(), "
          "or "
          "after the model's zero_grad()",
          parameter.name);
    }
    // One that is made of another's storage, as by Parameter(old.data), takes a copy.
    const bool borrows =
        !present && shards.by_storage.contains(parameter.tensor.storage().unsafeGetStorageImpl());
    if (!present) values[i] = borrows ? parameter.tensor.detach().clone() : parameter.tensor.variable_data();
    gradients[i] = parameter.tensor.grad();
  }
  engine.barrier(zero::Barrier::kRebuild);

  const zero::PlainMode plain;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].tensor.mutable_grad().reset();
    if (values[i].defined()) empty_out(parameters[i].tensor, engine.config());
  }
  engine.rebuild(parameters, optimizer);
  shards.by_tensor = std::move(next.shards->by_tensor);
  index_storages(parameters, shards);
  next.shards = adopted.shards;
  adopted = std::move(next);
  fill(engine, std::move(values));
  engine.add_gradients(gradients);
}

at::Tensor copy_of_rank_zero(const at::Tensor& tensor) {
  Process& all = process();
  at::Tensor own = tensor.detach().cpu().contiguous();
  const std::int64_t digest = zero::digest(own);
  std::array bounds{digest, -digest};
  all.collectives->all_reduce(std::span(bounds), comm::Reduction::kMax);
  if (bounds[0] == -bounds[1]) return own;

  std::vector<std::int64_t> words(own.nbytes() / sizeof(std::int64_t) + 1);
  if (all.world.rank == 0) std::memcpy(words.data(), own.const_data_ptr(), own.nbytes());
  all.collectives->all_reduce(std::span(words), comm::Reduction::kSum);
  at::Tensor result = at::empty(own.sizes(), own.options());
  std::memcpy(result.mutable_data_ptr(), words.data(), result.nbytes());
  return result;
}

void check_same_everywhere(const std::string& description, const std::string& what) {
  Process& all = process();
  std::vector<std::int64_t> hashes(all.world.size);
  hashes[all.world.rank] = static_cast<std::int64_t>(std::hash<std::string>()(description) >> 1);
  all.collectives->all_reduce(std::span(hashes), comm::Reduction::kSum);
  const auto other = std::ranges::find_if(hashes, [&](std::int64_t hash) { return hash != hashes[0]; });
  if (other != hashes.end())
    throw InputError("ranks 0 and {} have different {}", other - hashes.begin(), what);
}

std::string describe(const std::vector<NamedTensor>& tensors) {
  std::string text;
  for (const auto& [name, tensor] : tensors) text += c10::str(name, tensor.sizes(), tensor.dtype());
  return text;
}

}  // namespace shardrun::library
