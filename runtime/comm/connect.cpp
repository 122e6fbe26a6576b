#include "runtime/comm/connect.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

#include <ATen/Parallel.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/zeros.h>

#include "runtime/base/error.h"
#include "runtime/comm/nccl.h"
#include "runtime/comm/shared_segment.h"

namespace shardrun::comm {
namespace {

using Choice = config::Transport;

void check_options(const GroupOptions& options) {
  if (options.rank < 0 || options.rank >= options.world_size) {
    throw InputError("rank {} does not exist in a world of {}", options.rank, options.world_size);
  }
  if (options.device.is_cpu()) {
    if (options.transport != Choice::kNccl) return;
    throw InputError("collectives is nccl, which needs GPUs, but the device is cpu; use auto, shm or gloo");
  }
  if (options.transport == Choice::kShm || options.transport == Choice::kGloo) {
    throw InputError("collectives is {}, which is for CPUs, but the device is {}; use auto or nccl",
                     options.transport == Choice::kShm ? "shm" : "gloo", options.device.str());
  }
  if (!options.device.is_cuda() || at::detail::getCUDAHooks().deviceCount() == 0) {
    throw InputError("the device is {}, but PyTorch finds no GPU; set device to cpu", options.device.str());
  }
}

/// The first rank that is not on rank 0's host, or 0 if all are.
int find_remote_rank(KeyValueStore& store, const std::string& prefix, const GroupOptions& options) {
  const std::string host = options.host.empty() ? host_identity() : options.host;
  const auto host_key = [&](int rank) { return fmt::format("{}host/{}", prefix, rank); };
  if (options.rank != 0) {
    store.set(host_key(options.rank), host);
    return std::stoi(store.get(prefix + "remote"));
  }
  int remote = 0;
  for (int rank = 1; rank < options.world_size && remote == 0; ++rank) {
    if (store.get(host_key(rank)) != host) remote = rank;
  }
  store.set(prefix + "remote", std::to_string(remote));
  return remote;
}

/// Shares 16 MB among a rank's inboxes and outboxes, but keeps each between 64 KiB and 1 MiB.
std::int64_t gloo_message_bytes(int world_size) {
  constexpr std::int64_t kUnit = 64 << 10;
  return std::clamp<std::int64_t>(128 / world_size, 1, 16) * kUnit;
}

/// Ends the process if NCCL has failed. Only aborting the communicator would let the rank go on training with
/// whatever its buffers hold.
void exit_if_failed(Transport& transport, const GroupOptions& options) {
  try {
    transport.check();
  } catch (const std::exception& fault) {
    if (options.report_fault) {
      options.report_fault(fault);
    } else {
      std::fprintf(stderr, "shardrun: error: %s\n", fault.what());
    }
    std::fflush(nullptr);
    std::_Exit(1);
  }
}

GroupParts connect_parts(KeyValueStore& store, const GroupOptions& options, Activity& activity) {
  if (options.world_size == 1) {
    return {.transport = solo_transport(), .runner = host_runner(activity, /*overlap=*/false)};
  }
  const std::string prefix =
      fmt::format("comm/{}/", store.add(fmt::format("comm/groups/{}", options.rank), 1));
  const int remote = find_remote_rank(store, prefix, options);
  if (remote != 0 && options.transport == Choice::kShm) {
    throw InputError(
        "collectives is shm, but ranks 0 and {} are on different hosts or containers; use auto or gloo",
        remote);
  }
  const bool shm = remote == 0 && options.transport != Choice::kGloo;
  Links links = shm ? connect_shm(store, prefix, options)
                    : Links{.rounds = connect_gloo(store, prefix + "rounds/", options, kRoundBytes)};
  if (!options.device.is_cpu()) {
    std::unique_ptr<Transport> transport = nccl_transport(store, prefix + "nccl/", options, remote == 0);
    const auto watch = [&nccl = *transport, options] { exit_if_failed(nccl, options); };
    return {.rounds = std::move(links.rounds),
            .transport = std::move(transport),
            .runner = stream_runner(options.device, activity, watch)};
  }
  if (!shm)
    links.tensors = connect_gloo(store, prefix + "tensors/", options, gloo_message_bytes(options.world_size));
  // Time spent waiting on a network is worth hiding even with one core.
  const bool overlap = !shm || options.overlap.value_or(at::get_num_threads() > 1);
  return {.rounds = std::move(links.rounds),
          .transport = link_transport(std::move(links.tensors)),
          .runner = host_runner(activity, overlap)};
}

}  // namespace

std::unique_ptr<Collectives> connect(KeyValueStore& store, const GroupOptions& options) {
  check_options(options);
  static Activity unwatched;
  Activity& activity = options.activity != nullptr ? *options.activity : unwatched;
  auto group = std::make_unique<Collectives>(options, activity, connect_parts(store, options, activity));
  if (options.world_size > 1 && !options.device.is_cpu()) {
    // NCCL connects lazily for each kind of operation. A broken link between GPUs should show now, and
    // not in the first step.
    constexpr std::int64_t kNumel = 1 << 16;
    const at::Tensor full =
        at::zeros({options.world_size * kNumel}, at::TensorOptions(at::kFloat).device(options.device));
    const at::Tensor shard = slice(full, options.rank * kNumel, kNumel);
    const std::array works{group->reduce_scatter(full, shard, ops::Onto::kZeros, {}),
                           group->all_gather(shard, full)};
    group->drain();
  }
  return group;
}

}  // namespace shardrun::comm
