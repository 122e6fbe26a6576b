#include "runtime/zero/pager.h"

#include <ATen/ops/empty.h>

#include "runtime/zero/plain_mode.h"
#include "runtime/zero/residency.h"

namespace shardrun::zero {
namespace {

class Pager final : public Weights {
 public:
  Pager(Context& context, const config::ZeroConfig& config, Pages& pages, const StateArrays& arrays)
      : context_(context),
        pages_(pages),
        arrays_(arrays),
        residency_(context.layout, budget_for(context.layout, config)),
        frames_(context.layout.units().size()) {}

  bool on_demand() const override { return true; }

  void pin(int parameter, Page::Use use) override {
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
    if (use == Page::Use::kRead && context_.rounds.all().backward() && alone && residency_.oversized(unit)) {
      frame.release_when_unpinned = true;
    }
  }

  void unpin(int parameter) noexcept override {
    const int unit = context_.layout.placements()[parameter].unit;
    Frame& frame = frames_[unit];
    // A gather that began meanwhile keeps the buffer; the Residency will release it.
    if (--frame.pins == 0 && frame.release_when_unpinned && !frame.gathering) drop(unit);
  }

  at::Tensor local(int parameter) override {
    const Placement& placement = context_.layout.placements()[parameter];
    Frame& frame = frames_[placement.unit];
    finish_gather(frame);
    return frame.buffer.defined() ? frame.buffer.narrow(0, placement.offset, placement.numel) : at::Tensor();
  }

  void gather(int unit) override { carry_out(residency_.claim(unit)); }
  void end_pass() override { carry_out(residency_.end_pass()); }
  void before_update() override { carry_out(residency_.release_all()); }

 private:
  /// One unit on this rank. It follows the Residency, except that a pinned unit goes late and a huge
  /// one may go early.
  struct Frame {
    at::Tensor buffer;
    std::unique_ptr<comm::Work> gathering;
    CopyEvent staged;
    /// Whether the parameters' storages point into the buffer.
    bool mapped = false;
    int pins = 0;
    bool release_when_unpinned = false;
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
    Frame& frame = frames_[unit];
    finish_gather(frame);
    frame.release_when_unpinned = false;
    // A buffer that is still here gets the bytes that it already holds, so its readers are safe.
    if (!frame.buffer.defined()) {
      frame.buffer = at::empty({context_.layout.units()[unit].numel}, context_.options(context_.dtype));
    }
    frame.staged = context_.staging.on_copy_stream([&] {
      const at::Tensor shard =
          context_.staging.fetch(source(unit), context_.shard_range(unit), context_.device);
      frame.gathering = context_.collectives.all_gather(shard, frame.buffer);
    });
  }

  static void finish_gather(Frame& frame) {
    if (!frame.gathering) return;
    const PlainMode plain;
    frame.staged.block_current_stream();
    frame.gathering->wait();
    frame.gathering.reset();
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

  /// The buffer belongs to the compute stream, so kernels that still read it finish before any reuse.
  void drop(int unit) noexcept {
    Frame& frame = frames_[unit];
    if (frame.mapped) map(unit, nullptr);
    frame.buffer.reset();
    frame.release_when_unpinned = false;
  }

  void map(int unit, std::byte* buffer) {
    const std::size_t width = c10::elementSize(context_.dtype);
    for (const int parameter : context_.layout.units()[unit].parameters) {
      const std::int64_t offset = context_.layout.placements()[parameter].offset;
      pages_.point(parameter, buffer == nullptr ? nullptr : buffer + offset * width);
    }
    frames_[unit].mapped = buffer != nullptr;
  }

  Context& context_;
  Pages& pages_;
  const StateArrays& arrays_;
  Residency residency_;
  std::vector<Frame> frames_;
};

}  // namespace

std::unique_ptr<Weights> make_pager(Context& context, const config::ZeroConfig& config, Pages& pages,
                                    const StateArrays& arrays) {
  return std::make_unique<Pager>(context, config, pages, arrays);
}

}  // namespace shardrun::zero
