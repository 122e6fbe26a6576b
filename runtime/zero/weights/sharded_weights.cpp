#include <algorithm>
#include <utility>

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include "runtime/base/profile.h"
#include "runtime/ops/upload.h"
#include "runtime/zero/rounds/plain_mode.h"
#include "runtime/zero/state/row_selection.h"
#include "runtime/zero/weights/parameter_storage.h"
#include "runtime/zero/weights/residency.h"

namespace shardrun::zero {
namespace {

class ShardedWeights final : public Weights {
 public:
  ShardedWeights(Context& context, const config::ZeroConfig& config, ParameterStorages& storages,
                 const StateArrays& arrays)
      : context_(context),
        storages_(storages),
        arrays_(arrays),
        residency_(context.layout, budget_for(context.layout, config)),
        units_(context.layout.units().size()) {}

  bool on_demand() const override { return true; }

  void pin(int parameter, ManagedStorage::Use use) override {
    const int unit = context_.layout.unit_of(parameter);
    UnitState& state = units_[unit];
    // A unit that was only prefetched still takes a round, from which all ranks learn how far the pass is.
    if (state.pins == 0 && !(state.buffer.defined() && residency_.claimed(unit))) {
      context_.rounds.gather(unit, context_.parameters[parameter].name);
    }
    finish_gather(state);
    if (!state.mapped) point_storages(unit, static_cast<std::byte*>(state.buffer.data_ptr()));
    ++state.pins;

    // An oversized weight is read once in the backward pass. It goes at once, to make room for its gradient.
    const bool alone = context_.unit(unit).parameters.size() == 1;
    if (use == ManagedStorage::Use::kRead && context_.rounds.all().backward() && alone &&
        residency_.oversized(unit)) {
      state.release_when_unpinned = true;
    }
  }

  void unpin(int parameter) noexcept override {
    const int unit = context_.layout.unit_of(parameter);
    UnitState& state = units_[unit];
    // No readers means that a new gather is writing to the buffer, so the Residency must release it later.
    if (--state.pins == 0 && state.release_when_unpinned && !state.readers.empty()) drop(unit);
  }

  at::Tensor local(int parameter) override {
    const Placement& placement = context_.layout.placements()[parameter];
    UnitState& state = units_[placement.unit];
    finish_gather(state);
    return state.buffer.defined() ? state.buffer.narrow(0, placement.offset, placement.numel) : at::Tensor();
  }

  at::Tensor fetch_rows(int parameter, std::span<const std::int64_t> rows) override {
    const int unit = context_.layout.unit_of(parameter);
    const bool at_hand = units_[unit].buffer.defined() && residency_.claimed(unit);
    if (at_hand || context_.rounds.all().backward() ||
        !RowSelection::suits(context_, parameter, std::ssize(rows))) {
      return {};
    }
    wanted_ = {.unit = unit, .rows = rows};
    const auto forget = c10::make_scope_exit([this] { wanted_ = {}; });
    context_.rounds.gather_rows(unit, context_.parameters[parameter].name);
    return wanted_.values;
  }

  void gather_rows(int unit) override {
    const profile::Span span(profile::Part::kGathers, "gather rows");
    const bool mine = wanted_.unit == unit;
    const RowSelection selection(context_, unit, mine ? wanted_.rows : std::span<const std::int64_t>());
    offload::StateArray& array = source(unit);
    const at::Tensor shard = context_.staging.fetch(array, context_.shard_range(unit), array.device());
    at::Tensor slice =
        selection.as_cells(shard).index_select(0, ops::upload(selection.owned(), array.device()));
    slice = slice.to(context_.device).resize_({selection.slice_numel()});
    const at::Tensor message =
        at::empty({context_.shard.count * slice.numel()}, context_.options(context_.dtype));
    context_.collectives.all_gather(slice, message)->wait();
    if (!mine) return;
    const std::int64_t width = context_.parameters[context_.unit(unit).parameters.front()].tensor.size(1);
    wanted_.values = selection.as_cells(message)
                         .index_select(0, ops::upload(selection.places(wanted_.rows), context_.device))
                         .view({std::ssize(wanted_.rows), width});
  }

  void gather(int unit) override { carry_out(residency_.claim(unit)); }
  void end_pass() override { carry_out(residency_.end_pass()); }
  void before_update() override { carry_out(residency_.release_all()); }

 private:
  /// One unit on this rank. It is resident when the Residency says so, except that a pinned unit is evicted
  /// late and an oversized one may be evicted early.
  struct UnitState {
    at::Tensor buffer;
    /// Receives a gather in place of a pinned buffer, in which a kernel may have made a write.
    at::Tensor spare;
    /// The buffer's latest gather, and the streams that have waited for it.
    std::unique_ptr<comm::Work> gather;
    comm::StreamEvent staged;
    std::vector<c10::Stream> readers;
    /// Whether the parameters' storages point into the buffer.
    bool mapped = false;
    int pins = 0;
    bool release_when_unpinned = false;
  };

  /// What this rank is waiting for in fetch_rows().
  struct WantedRows {
    std::optional<int> unit;
    std::span<const std::int64_t> rows;
    at::Tensor values;
  };

  offload::StateArray& source(int unit) const {
    if (context_.unit(unit).frozen) return *arrays_.frozen;
    return arrays_.compute != nullptr && !context_.unit(unit).fp32 ? *arrays_.compute : *arrays_.master;
  }

  void carry_out(const Residency::Moves& moves) {
    for (const int unit : moves.release) release(unit);
    for (const int unit : moves.gather) start_gather(unit);
    if (moves.upcoming) source(*moves.upcoming).prefetch(context_.shard_range(*moves.upcoming));
  }

  void start_gather(int unit) {
    const profile::Span span(profile::Part::kGathers, "start gather");
    UnitState& state = units_[unit];
    state.release_when_unpinned = false;
    // If the buffer is still here, the gather writes the bytes that it already holds, so its readers are
    // safe.
    if (!state.buffer.defined()) {
      state.buffer = at::empty({context_.unit(unit).numel}, context_.options(context_.dtype_of(unit)));
    }
    if (state.pins > 0 && !state.spare.defined()) state.spare = state.buffer.new_empty(state.buffer.sizes());
    state.staged = context_.staging.on_copy_stream([&] {
      const at::Tensor shard =
          context_.staging.fetch(source(unit), context_.shard_range(unit), context_.device);
      state.gather = context_.collectives.all_gather(shard, state.pins > 0 ? state.spare : state.buffer);
    });
    state.readers.clear();
  }

  /// Makes the buffer ready for the current stream.
  void finish_gather(UnitState& state) const {
    if (!state.gather) return;
    const c10::Stream stream = comm::current_stream(context_.device);
    if (std::ranges::find(state.readers, stream) != state.readers.end()) return;
    const profile::Span span(profile::Part::kGathers, "wait for gather");
    const PlainMode plain;
    state.staged.block_current_stream();
    state.gather->wait();
    // The user's code cannot do this itself, because the allocator ignores record_stream() on a managed
    // storage.
    c10::impl::VirtualGuardImpl(stream.device_type())
        .recordDataPtrOnStream(state.buffer.storage().data_ptr(), stream);
    state.readers.push_back(stream);
  }

  void release(int unit) {
    UnitState& state = units_[unit];
    finish_gather(state);
    if (state.pins > 0) {
      state.release_when_unpinned = true;
    } else {
      drop(unit);
    }
  }

  /// The allocator knows the buffer's readers, so their kernels finish before any reuse.
  void drop(int unit) noexcept {
    UnitState& state = units_[unit];
    if (state.mapped) point_storages(unit, nullptr);
    state = {};
  }

  void point_storages(int unit, std::byte* buffer) {
    const std::size_t width = c10::elementSize(context_.dtype_of(unit));
    for (const int parameter : context_.unit(unit).parameters) {
      const std::int64_t offset = context_.layout.placements()[parameter].offset;
      storages_[parameter].point_to(buffer == nullptr ? nullptr : buffer + offset * width);
    }
    units_[unit].mapped = buffer != nullptr;
  }

  Context& context_;
  ParameterStorages& storages_;
  const StateArrays& arrays_;
  Residency residency_;
  std::vector<UnitState> units_;
  WantedRows wanted_;
};

}  // namespace

std::unique_ptr<Weights> make_sharded_weights(Context& context, const config::ZeroConfig& config,
                                              ParameterStorages& storages, const StateArrays& arrays) {
  return std::make_unique<ShardedWeights>(context, config, storages, arrays);
}

}  // namespace shardrun::zero
