#include "worker/rank/rank.h"

#include <cstdlib>
#include <functional>
#include <span>

#include "runtime/base/error.h"
#include "runtime/comm/connect.h"
#include "worker/rank/device.h"

namespace shardrun::worker {

PendingLoss::PendingLoss(const at::Tensor& sum, double weight)
    : sum_(sum.to(at::kCPU, sum.scalar_type(), /*non_blocking=*/true)),
      copied_(comm::current_stream(sum.device())),
      weight_(weight) {}

double PendingLoss::total(comm::Collectives& collectives) const {
  copied_.block_host();
  double loss = sum_.item<double>() * weight_;
  collectives.all_reduce(std::span(&loss, 1), comm::Reduction::kSum);
  return loss;
}

Rank::Rank(Control& own_control)
    : control(own_control),
      progress(std::bind_front(&Control::progress, &control)),
      notify(std::bind_front(&Control::note, &control)) {}

void Rank::connect(c10::Device own_device, config::Transport transport, std::chrono::seconds timeout) {
  device = own_device;
  open_device(device);
  const std::string& address = control.assignment().address;
  comm::GroupOptions group{.rank = index(),
                           .world_size = world_size(),
                           .device = device,
                           .transport = transport,
                           .address = address,
                           .timeout = timeout,
                           .activity = &control.activity()};
  if (control.has_coordinator()) {
    // Left alone, NCCL would listen on a public interface even for a job on one host.
    if (address == "127.0.0.1") ::setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
    group.report_fault = [this](const std::exception& fault) {
      const bool lost_peer = dynamic_cast<const PeerError*>(&fault) != nullptr;
      control.fail(lost_peer ? Failure::kLostPeer : Failure::kError, fault.what());
    };
  }
  collectives = comm::connect(control.store(), group);
  policy.emplace(control, *collectives);
  writer.emplace(control, *collectives);
}

void Rank::begin_training(const TrainingBegan& began) {
  if (leads()) control.begin_training(began);
  policy->note_save();
  begin_step();
}

void Rank::note_checkpoint(std::int64_t step, const std::filesystem::path& path) {
  if (leads()) control.report_checkpoint({step, path});
  policy->note_save();
}

StepMetrics Rank::end_step(StepMetrics metrics, const PendingLoss& loss, const zero::StepResult& result,
                           std::optional<double> ideal_seconds) {
  metrics.loss = loss.total(*collectives);
  metrics.grad_norm = result.grad_norm;
  metrics.loss_scale = result.loss_scale;
  metrics.skipped = result.skipped;
  metrics.step_seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - step_began).count();
  if (!leads() || !control.has_coordinator()) return metrics;
  metrics.peak_device_bytes = peak_device_bytes(device);
  if (ideal_seconds) metrics.mfu = *ideal_seconds / metrics.step_seconds;
  control.report_step(metrics);
  return metrics;
}

void Rank::leave(std::optional<Outcome> outcome, const protocol::Results& results) {
  // A rank that left early would look lost to one that is still in its last collective.
  collectives->drain();
  if (outcome) control.finish(*outcome, results);
  collectives->close();
}

}  // namespace shardrun::worker
