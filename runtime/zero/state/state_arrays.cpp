#include "runtime/zero/state/state_arrays.h"

#include <algorithm>
#include <iterator>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "runtime/base/error.h"

namespace shardrun::zero {
namespace {

/// Null for a moment, and for a slot that is in no array.
offload::StateArray* find_array(const StateArrays& arrays, int parameter, const std::string& slot) {
  const bool frozen = arrays.context.layout.frozen(parameter);
  if (slot == kMasterSlot) return frozen ? arrays.frozen : arrays.master;
  return !frozen && slot == kGradientSlot ? arrays.gradient : nullptr;
}

bool is_in_array(const StateArrays& arrays, int parameter, const std::string& slot) {
  return find_array(arrays, parameter, slot) != nullptr || arrays.moments.has(parameter, slot);
}

void check_in_array(const StateArrays& arrays, int parameter, const std::string& slot) {
  if (is_in_array(arrays, parameter, slot)) return;
  throw InputError("the parameter {} has no state named {}", arrays.context.parameters[parameter].name, slot);
}

/// Part of an owned piece, in the type that it is kept in.
at::Tensor load_part(const StateArrays& arrays, int parameter, const std::string& slot, std::int64_t offset,
                     std::int64_t numel) {
  const auto own = arrays.own_slots[parameter].find(slot);
  if (own != arrays.own_slots[parameter].end()) return own->second.narrow(0, offset, numel);
  check_in_array(arrays, parameter, slot);
  const Piece owned = arrays.context.layout.piece(parameter, arrays.context.owned);
  const Piece part{parameter, owned.begin + offset, numel, owned.position + offset};
  offload::StateArray* array = find_array(arrays, parameter, slot);
  if (array == nullptr) return arrays.moments.load(part, slot);
  if (numel == 0) return at::empty({0}, at::TensorOptions(at::kFloat).device(array->device()));
  return array->load({part.position, numel});
}

void store_piece(offload::StateArray& array, const Piece& piece, const at::Tensor& values) {
  const at::Tensor target = array.blank({piece.position, piece.numel});
  if (target.const_data_ptr() != values.const_data_ptr()) target.copy_(values);
  array.store({piece.position, piece.numel}, target);
}

/// Fills `values`, which is fp32 on the host.
at::Tensor read_chunk(const Context& context, const StateReader& read, const std::string& slot,
                      const Chunk& chunk, const at::Tensor& values) {
  values.zero_();
  for (const Piece& piece : chunk.pieces) {
    float* first = values.mutable_data_ptr<float>() + (piece.position - chunk.position);
    read({context.parameters[piece.parameter].name, slot, piece.begin, piece.numel},
         std::span(first, piece.numel));
  }
  return values;
}

/// Loads a frozen parameter's piece a chunk at a time. It gets a master only if the compute type rounds a
/// value.
void load_frozen(StateArrays& arrays, const StateReader& read, const Piece& owned) {
  const Context& context = arrays.context;
  arrays.own_slots[owned.parameter].erase(kMasterSlot);
  at::Tensor exact;
  for (std::int64_t done = 0; done < owned.numel; done += StateArrays::kChunkNumel) {
    const std::int64_t numel = std::min(StateArrays::kChunkNumel, owned.numel - done);
    const at::Tensor values = at::empty({numel}, at::kFloat);
    read({context.parameters[owned.parameter].name, kMasterSlot, owned.begin + done, numel},
         std::span(values.mutable_data_ptr<float>(), numel));
    const at::Tensor rounded = values.to(context.dtype);
    store_piece(*arrays.frozen, {.numel = numel, .position = owned.position + done}, rounded);
    if (!exact.defined() && context.dtype != at::kFloat && !rounded.to(at::kFloat).equal(values)) {
      exact = at::empty({owned.numel}, at::kFloat);
      exact.narrow(0, 0, done).copy_(load_part(arrays, owned.parameter, kMasterSlot, 0, done));
    }
    if (exact.defined()) exact.narrow(0, done, numel).copy_(values);
  }
  if (exact.defined()) arrays.own_slots[owned.parameter][kMasterSlot] = exact;
}

}  // namespace

Tiers tiers_for(const config::EngineConfig& config) {
  using config::Offload;
  const config::ZeroConfig& zero = config.zero;
  const bool fp32 = config.precision == config::Precision::kFp32;
  const bool offloaded = zero.offload_optimizer != Offload::kNone;

  Tiers tiers{.moments = zero.offload_optimizer};
  if (zero.stage >= 2) tiers.gradient = zero.offload_optimizer;
  tiers.bf16_sums = zero.bf16_sums && tiers.gradient == Offload::kNone;
  if (zero.stage < 3) {
    if (offloaded || !fp32) tiers.master = zero.offload_optimizer;
    return tiers;
  }
  // With the optimizer on the device, the masters are the only parameters that there are to offload.
  tiers.master = offloaded ? zero.offload_optimizer : zero.offload_param;
  if (offloaded && !(fp32 && zero.offload_param == zero.offload_optimizer))
    tiers.compute = zero.offload_param;
  return tiers;
}

std::vector<std::string> StateArrays::slots(int parameter) const {
  std::vector<std::string> names{kMasterSlot};
  if (!context.layout.frozen(parameter))
    std::ranges::copy(moments.names(parameter), std::back_inserter(names));
  for (const auto& [name, values] : own_slots[parameter]) {
    if (name != kMasterSlot) names.push_back(name);
  }
  return names;
}

at::Tensor StateArrays::piece(int parameter, const std::string& slot) const {
  const std::int64_t numel = context.layout.piece(parameter, context.owned).numel;
  const at::Tensor values = load_part(*this, parameter, slot, 0, numel);
  return values.to(moments.has(parameter, slot) ? optimizer_device : values.device(), at::kFloat);
}

void StateArrays::store(int parameter, const std::string& slot, const at::Tensor& values) {
  const Piece piece = context.layout.piece(parameter, context.owned);
  TORCH_CHECK(values.dim() == 1 && values.numel() == piece.numel, "that is not this rank's piece of ",
              context.parameters[parameter].name);
  if (moments.has(parameter, slot)) return moments.store(piece, slot, values);
  offload::StateArray* array = find_array(*this, parameter, slot);
  if (array == nullptr) {
    own_slots[parameter][slot] = values.to(optimizer_device, at::kFloat).contiguous();
    return;
  }
  if (piece.numel == 0) return;
  store_piece(*array, piece, values);
  if (array == master && compute != nullptr) store_piece(*compute, piece, values);
  if (array != frozen) return;
  if (values.to(context.dtype).to(values.scalar_type()).equal(values)) {
    own_slots[parameter].erase(slot);
  } else {
    own_slots[parameter][slot] = values.to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  }
}

void StateArrays::remove(int parameter, const std::string& slot) {
  if (!is_in_array(*this, parameter, slot)) {
    own_slots[parameter].erase(slot);
  } else {
    store(parameter, slot, piece(parameter, slot).zero_());
  }
}

void StateArrays::read(int parameter, const std::string& slot, std::int64_t begin,
                       std::span<float> out) const {
  const Piece piece = context.layout.piece(parameter, context.owned);
  TORCH_CHECK(begin >= piece.begin && begin + std::ssize(out) <= piece.begin + piece.numel,
              "this rank does not own that range of ", context.parameters[parameter].name);
  for (std::int64_t done = 0; done < std::ssize(out); done += kChunkNumel) {
    const std::int64_t numel = std::min(kChunkNumel, std::ssize(out) - done);
    const at::Tensor values = load_part(*this, parameter, slot, begin - piece.begin + done, numel);
    if (values.is_cpu() && values.scalar_type() == at::kFloat) {
      // copy_ would start a second team of threads.
      std::copy_n(values.const_data_ptr<float>(), numel, out.data() + done);
    } else {
      // It blocks this thread, but must not hold up the kernels that the training thread enqueues.
      context.staging.on_copy_stream(
          [&] { at::from_blob(out.data() + done, {numel}, at::kFloat).copy_(values); });
    }
  }
}

void StateArrays::write(int parameter, const std::string& slot, const Change& change) {
  const Piece owned = context.layout.piece(parameter, context.owned);
  // This throws on every rank alike, whatever it owns.
  if (!own_slots[parameter].contains(slot)) check_in_array(*this, parameter, slot);
  if (!change.mask.defined()) {
    const at::Tensor part = change.values.narrow(0, owned.begin, owned.numel);
    return store(parameter, slot, is_in_array(*this, parameter, slot) ? part : part.clone());
  }
  const at::Tensor values = piece(parameter, slot);
  if (context.dtype_of(context.layout.unit_of(parameter)) != at::kFloat)
    return store(parameter, slot, displaced.apply(parameter, owned.begin, values, change));
  change.apply(owned.begin, values);
  store(parameter, slot, values);
}

void StateArrays::load(const StateReader& read, bool with_moments, const Progress& progress) {
  displaced.clear();
  Staging& staging = context.staging;
  const auto load_slot = [&](offload::StateArray& array, offload::Range range, const std::string& slot,
                             const Chunk& chunk) {
    return read_chunk(context, read, slot, chunk, staging.blank(array, range, at::kFloat, c10::kCPU));
  };
  const auto load_moments = [&](const Chunk& chunk) {
    const Moments::Group& group = moments.group_of(chunk);
    for (std::size_t i = 0; i < group.names.size(); ++i) {
      const std::string& slot = group.names[i];
      if (group.method == optim::Method::kQuantised) {
        moments.store(chunk.pieces.front(), slot,
                      read_chunk(context, read, slot, chunk, at::empty({chunk.numel}, at::kFloat)));
      } else {
        const offload::Range range = moments.range(chunk);
        staging.put_back(*group.arrays[i], range, load_slot(*group.arrays[i], range, slot, chunk));
      }
    }
  };

  const Layout& layout = context.layout;
  const std::int64_t total = (layout.numel() + layout.frozen_numel()) / context.owned.count;
  std::int64_t done = 0;
  for (const Chunk& chunk : moments.chunks(kChunkNumel)) {
    const offload::Range range{chunk.position, chunk.numel};
    const at::Tensor values = load_slot(*master, range, kMasterSlot, chunk);
    if (compute != nullptr) {
      const at::Tensor rounded = staging.blank(*compute, range, context.dtype, c10::kCPU);
      ops::convert(values, rounded);
      staging.put_back(*compute, range, rounded);
    }
    staging.put_back(*master, range, values);
    if (with_moments) load_moments(chunk);
    progress("loading weights", done += chunk.numel, total);
  }
  for (int i = 0; i < std::ssize(context.parameters); ++i) {
    const Piece owned = layout.piece(i, context.owned);
    if (!layout.frozen(i) || owned.numel == 0) continue;
    load_frozen(*this, read, owned);
    progress("loading weights", done += owned.numel, total);
  }
  staging.drain();
}

}  // namespace shardrun::zero
