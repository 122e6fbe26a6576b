#include "runtime/zero/weights/sharded_weights.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include "runtime/base/profile.h"
#include "runtime/ops/upload.h"
#include "runtime/zero/rounds/plain_mode.h"
#include "runtime/zero/state/row_selection.h"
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
        frames_(context.layout.units().size()) {}

  bool on_demand() const override { return true; }

  void pin(int parameter, ManagedStorage::Use use) override {
    const int unit = context_.layout.placements()[parameter].unit;
    Frame& frame = frames_[unit];
    if (frame.pins == 0 && !(frame.buffer.defined() && residency_.claimed(unit))) {
      context_.rounds.gather(unit, context_.parameters[parameter].name);
    }
    finish_gather(frame);
    if (!frame.mapped) map(unit, static_cast<std::byte*>(frame.buffer.data_ptr()));
    ++frame.pins;

    // A huge weight is read once in the backward pass, and its gradient then needs the same room.
    const bool alone = context_.layout.units()[unit].parameters.size() == 1;
    if (use == ManagedStorage::Use::kRead && context_.rounds.all().backward() && alone &&
        residency_.oversized(unit)) {
      frame.release_when_unpinned = true;
    }
  }

  void unpin(int parameter) noexcept override {
    const int unit = context_.layout.placements()[parameter].unit;
    Frame& frame = frames_[unit];
    // A gather that began meanwhile keeps the buffer; the Residency will release it.
    if (--frame.pins == 0 && frame.release_when_unpinned && !frame.readers.empty()) drop(unit);
  }

  at::Tensor local(int parameter) override {
    const Placement& placement = context_.layout.placements()[parameter];
    Frame& frame = frames_[placement.unit];
    finish_gather(frame);
    return frame.buffer.defined() ? frame.buffer.narrow(0, placement.offset, placement.numel) : at::Tensor();
  }

  at::Tensor fetch_rows(int parameter, std::span<const std::int64_t> rows) override {
    const int unit = context_.layout.placements()[parameter].unit;
    const bool at_hand = frames_[unit].buffer.defined() && residency_.claimed(unit);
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
    const std::int64_t width =
        context_.parameters[context_.layout.units()[unit].parameters.front()].tensor.size(1);
    wanted_.values = selection.as_cells(message)
                         .index_select(0, ops::upload(selection.places(wanted_.rows), context_.device))
                         .view({std::ssize(wanted_.rows), width});
  }

  void gather(int unit) override { carry_out(residency_.claim(unit)); }
  void end_pass() override { carry_out(residency_.end_pass()); }
  void before_update() override { carry_out(residency_.release_all()); }

 private:
  /// One unit on this rank. It follows the Residency, except that a pinned unit goes late and a huge
  /// one may go early.
  struct Frame {
    at::Tensor buffer;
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
    if (context_.layout.units()[unit].frozen) return *arrays_.frozen;
    return arrays_.compute != nullptr ? *arrays_.compute : *arrays_.master;
  }

  void carry_out(const Residency::Moves& moves) {
    for (const int unit : moves.release) release(unit);
    for (const int unit : moves.gather) start_gather(unit);
    if (moves.upcoming) source(*moves.upcoming).prefetch(context_.shard_range(*moves.upcoming));
  }

  void start_gather(int unit) {
    const profile::Span span(profile::Part::kGathers, "start gather");
    Frame& frame = frames_[unit];
    frame.release_when_unpinned = false;
    // A buffer that is still here gets the bytes that it already holds, so its readers are safe.
    if (!frame.buffer.defined()) {
      frame.buffer = at::empty({context_.layout.units()[unit].numel}, context_.options(context_.dtype));
    }
    frame.staged = context_.staging.on_copy_stream([&] {
      const at::Tensor shard =
          context_.staging.fetch(source(unit), context_.shard_range(unit), context_.device);
      frame.gather = context_.collectives.all_gather(shard, frame.buffer);
    });
    frame.readers.clear();
  }

  /// Makes the buffer ready for the current stream.
  void finish_gather(Frame& frame) const {
    if (!frame.gather) return;
    const c10::Stream stream = comm::current_stream(context_.device);
    if (std::ranges::find(frame.readers, stream) != frame.readers.end()) return;
    const profile::Span span(profile::Part::kGathers, "wait for gather");
    const PlainMode plain;
    frame.staged.block_current_stream();
    frame.gather->wait();
    // A module cannot do this itself: the allocator ignores record_stream() on a paged parameter.
    c10::impl::VirtualGuardImpl(stream.device_type())
        .recordDataPtrOnStream(frame.buffer.storage().data_ptr(), stream);
    frame.readers.push_back(stream);
  }

  void release(int unit) {
    Frame& frame = frames_[unit];
    finish_gather(frame);
    if (frame.pins > 0) {
      frame.release_when_unpinned = true;
    } else {
      drop(unit);
    }
  }

  /// The allocator knows the buffer's readers, so their kernels finish before any reuse.
  void drop(int unit) noexcept {
    Frame& frame = frames_[unit];
    if (frame.mapped) map(unit, nullptr);
    frame = {};
  }

  void map(int unit, std::byte* buffer) {
    const std::size_t width = c10::elementSize(context_.dtype);
    for (const int parameter : context_.layout.units()[unit].parameters) {
      const std::int64_t offset = context_.layout.placements()[parameter].offset;
      storages_.point(parameter, buffer == nullptr ? nullptr : buffer + offset * width);
    }
    frames_[unit].mapped = buffer != nullptr;
  }

  Context& context_;
  ParameterStorages& storages_;
  const StateArrays& arrays_;
  Residency residency_;
  std::vector<Frame> frames_;
  WantedRows wanted_;
};

}  // namespace

std::unique_ptr<Weights> make_sharded_weights(Context& context, const config::ZeroConfig& config,
                                              ParameterStorages& storages, const StateArrays& arrays) {
  return std::make_unique<ShardedWeights>(context, config, storages, arrays);
}

}  // namespace shardrun::zero
