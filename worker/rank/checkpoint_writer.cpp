#include "worker/rank/checkpoint_writer.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <set>
#include <string_view>

#include "runtime/base/host_memory.h"
#include "runtime/comm/collectives.h"
#include "runtime/zero/engine.h"
#include "worker/control/control.h"

namespace shardrun::worker {
namespace {

/// Whoever offloads to NVMe has no memory to lend.
constexpr std::int64_t kMaxCopyBytesWithNvme = 64 << 20;

}  // namespace

CheckpointWriter::CheckpointWriter(Control& control, comm::Collectives& collectives)
    : control_(control),
      group_(collectives.rank(), collectives.world_size(), control.store(),
             [&collectives](std::span<std::int64_t> values) {
               collectives.all_reduce(values, comm::Reduction::kSum);
             }) {
  control_.set_save_waiter([this] { wait(); });
}

CheckpointWriter::~CheckpointWriter() { control_.set_save_waiter({}); }

void CheckpointWriter::open(zero::Engine& engine, const checkpoint::OutputFolder& folder,
                            checkpoint::SaverOptions options, bool reports) {
  wait();
  engine_ = &engine;
  engine.before_state_changes([this] { release_state(); });
  const config::ZeroConfig& zero = engine.config().zero;
  const bool on_nvme =
      zero.offload_optimizer == config::Offload::kNvme || zero.offload_param == config::Offload::kNvme;
  options.spare_bytes = [on_nvme, processes = control_.assignment().local_world_size] {
    return std::min(spare_memory(processes), on_nvme ? kMaxCopyBytesWithNvme : INT64_MAX);
  };
  options.progress = std::bind_front(&Control::progress, &control_);
  options.notify = std::bind_front(&Control::note, &control_);
  // metrics.jsonl must never lack a step that a checkpoint has.
  options.before_publish = [this, then = options.before_publish] {
    control_.flush();
    then();
  };
  options.published = [this, folder, reports, first = options.published](std::int64_t step) {
    first(step);
    if (reports) control_.report_checkpoint({step, folder.checkpoint(step)});
  };
  saver_.emplace(folder, group_, std::move(options));
}

void CheckpointWriter::save(Save save) {
  const auto begin = std::chrono::steady_clock::now();
  wait();
  step_ = save.manifest.step;
  may_fail_ = save.may_fail;
  std::vector<StateRange> owned = engine_->owned_state();
  std::set<std::string_view> listed;
  for (const checkpoint::TensorRecord& tensor : save.manifest.tensors) listed.insert(tensor.parameter.name);
  std::erase_if(owned, [&](const StateRange& range) { return !listed.contains(range.parameter); });
  for (const auto& [name, values] : save.arrays)
    owned.push_back({name.first, name.second, 0, std::ssize(values)});
  auto read = [engine = engine_, arrays = std::make_shared<ExtraArrays>(std::move(save.arrays))](
                  const StateRange& range, std::span<float> out) {
    const auto array = arrays->find({range.parameter, range.slot});
    if (array == arrays->end()) return engine->read_state(range, out);
    std::copy_n(array->second.begin() + range.begin, range.numel, out.begin());
  };
  saver_->save(std::move(save.manifest), std::move(owned), std::move(read), save.best);
  stall_ = std::chrono::steady_clock::now() - begin;
}

void CheckpointWriter::wait() {
  if (saver_) attempt([this] { saver_->wait(); });
}

void CheckpointWriter::release_state() {
  attempt([this] {
    const auto begin = std::chrono::steady_clock::now();
    const std::int64_t copied = saver_->release();
    if (!stall_) return;
    const std::chrono::duration<double> stall =
        *std::exchange(stall_, std::nullopt) + (std::chrono::steady_clock::now() - begin);
    control_.log(fmt::format("checkpoint-{} stalled training for {:.6f} s, and copied {} bytes", step_,
                             stall.count(), copied));
  });
}

void CheckpointWriter::attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (!may_fail_) throw;
    control_.note(error.what());
  }
}

}  // namespace shardrun::worker
