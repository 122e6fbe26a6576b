#include "runtime/zero/pager.h"

#include <deque>

#include <ATen/ops/empty.h>

#include "runtime/base/error.h"
#include "runtime/zero/interceptor.h"
#include "runtime/zero/residency.h"

namespace shardrun::zero {
namespace {

class Pager final : public Weights {
 public:
  Pager(Context& context, const config::ZeroConfig& config, offload::StateArray& source)
      : context_(context),
        source_(source),
        residency_(context.layout, budget_for(context.layout, config)),
        frames_(context.layout.units().size()) {
    for (int parameter = 0; parameter < std::ssize(context.parameters); ++parameter) {
      pages_.emplace_back(*this, parameter);
      point(parameter, nullptr);
    }
  }

  ~Pager() override {
    for (const Parameter& parameter : context_.parameters) {
      parameter.tensor.storage().set_data_ptr_noswap(c10::DataPtr(nullptr, context_.device));
      parameter.tensor.storage().set_nbytes(0);
    }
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

  struct ParameterPage final : Page {
    ParameterPage(Pager& owner, int index) : pager(owner), parameter(index) {}
    void pin(Use use, const char* operator_name) override { pager.pin(parameter, use, operator_name); }
    void unpin() noexcept override { pager.unpin(parameter); }

    Pager& pager;
    int parameter;
  };

  void pin(int parameter, Page::Use use, const char* operator_name) {
    if (use == Page::Use::kWrite) {
      throw Error("{} writes to the parameter {}, which at stage 3 only the optimizer may change",
                  operator_name, context_.parameters[parameter].name);
    }
    const int unit = context_.layout.placements()[parameter].unit;
    Frame& frame = frames_[unit];
    if (frame.pins == 0 && !(frame.buffer.defined() && residency_.claimed(unit)))
      context_.rounds.gather(unit);
    finish_gather(frame);
    if (!frame.mapped) map(unit, static_cast<std::byte*>(frame.buffer.data_ptr()));
    ++frame.pins;

    // A huge weight is read once in the backward pass, and its gradient then needs the same room.
    const bool alone = context_.layout.units()[unit].parameters.size() == 1;
    if (use == Page::Use::kRead && context_.rounds.backward() && alone && residency_.oversized(unit)) {
      frame.release_when_unpinned = true;
    }
  }

  void unpin(int parameter) noexcept {
    const int unit = context_.layout.placements()[parameter].unit;
    Frame& frame = frames_[unit];
    // A gather that began meanwhile keeps the buffer; the Residency will release it.
    if (--frame.pins == 0 && frame.release_when_unpinned && !frame.gathering) drop(unit);
  }

  void carry_out(const Residency::Moves& moves) {
    for (const int unit : moves.release) release(unit);
    for (const int unit : moves.gather) start_gather(unit);
    if (moves.upcoming) source_.prefetch(context_.shard_range(*moves.upcoming));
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
      const at::Tensor shard = context_.staging.fetch(source_, context_.shard_range(unit), context_.device);
      frame.gathering = context_.collectives.all_gather(shard, frame.buffer);
    });
  }

  static void finish_gather(Frame& frame) {
    if (!frame.gathering) return;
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
    for (const int parameter : context_.layout.units()[unit].parameters) point(parameter, buffer);
    frames_[unit].mapped = buffer != nullptr;
  }

  void point(int parameter, std::byte* buffer) {
    const Placement& placement = context_.layout.placements()[parameter];
    const std::size_t width = c10::elementSize(context_.dtype);
    std::byte* data = buffer == nullptr ? nullptr : buffer + placement.offset * width;
    const c10::Storage& storage = context_.parameters[parameter].tensor.storage();
    storage.set_data_ptr_noswap(pages_[parameter].data_ptr(data, context_.device));
    storage.set_nbytes(buffer == nullptr ? 0 : placement.numel * width);
  }

  Context& context_;
  offload::StateArray& source_;
  Residency residency_;
  std::vector<Frame> frames_;
  std::deque<ParameterPage> pages_;
  Interceptor interceptor_;
};

}  // namespace

std::unique_ptr<Weights> make_pager(Context& context, const config::ZeroConfig& config,
                                    offload::StateArray& source) {
  return std::make_unique<Pager>(context, config, source);
}

}  // namespace shardrun::zero
