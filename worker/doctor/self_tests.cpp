#include "worker/doctor/self_tests.h"

#include <array>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "runtime/base/error.h"
#include "runtime/comm/connect.h"
#include "runtime/comm/memory_store.h"
#include "runtime/ops/self_check.h"

namespace shardrun::worker {
namespace {

/// NCCL can take many seconds to connect a large host.
constexpr std::chrono::seconds kDeadline{90};

SelfTest test_kernels(c10::Device device) {
  SelfTest test{.name = "kernels on " + device.str()};
  const std::vector<ops::KernelCheck> checks = ops::check_kernels(device);
  int failures = 0;
  for (const ops::KernelCheck& check : checks) {
    if (!check.problem.empty() && failures++ == 0) test.detail = check.kernel + ": " + check.problem;
  }
  if (failures == 0) {
    test.detail = fmt::format("all {} agree with their references", checks.size());
  } else {
    test.verdict = Verdict::kFailed;
    test.detail = fmt::format("{} of {}, the first being {}", failures, checks.size(), test.detail);
  }
  return test;
}

/// All values are small integers, so every result is exact.
void exercise(comm::Collectives& group, c10::Device device) {
  constexpr std::int64_t kShardNumel = 100'003;
  const int ranks = group.world_size();
  const at::Tensor pattern = at::arange(ranks * kShardNumel, at::kFloat).remainder(251);
  const at::Tensor own = pattern.narrow(0, group.rank() * kShardNumel, kShardNumel);

  const at::Tensor full = at::zeros(pattern.sizes(), at::kBFloat16).to(device);
  group.all_gather(own.to(device), full)->wait();
  if (!full.cpu().to(at::kFloat).equal(pattern)) throw Error("all-gather gave wrong values");

  const int sum_of_weights = ranks * (ranks + 1) / 2;
  const at::Tensor shard = at::zeros(own.sizes(), at::kFloat).to(device);
  group.reduce_scatter(pattern.mul(group.rank() + 1).to(device), shard, ops::Onto::kZeros, {})->wait();
  if (!shard.cpu().equal(own.mul(sum_of_weights))) throw Error("reduce-scatter gave wrong values");

  std::array<std::int64_t, 1> weight{group.rank() + 1};
  group.all_reduce(weight, comm::Reduction::kSum);
  if (weight[0] != sum_of_weights) throw Error("all-reduce gave {}, not {}", weight[0], sum_of_weights);
}

/// Shared with the ranks' threads, which outlive the test if they hang.
class Trial {
 public:
  explicit Trial(int ranks) : unfinished_(ranks) {}

  void run_rank(const comm::GroupOptions& options) {
    std::unique_ptr<comm::Collectives> group;
    std::string problem;
    try {
      const c10::DeviceGuard guard(options.device);
      group = comm::connect(store_, options);
      exercise(*group, options.device);
    } catch (const c10::Error& error) {
      problem = fmt::format("rank {}: {}", options.rank, error.what_without_backtrace());
    } catch (const std::exception& error) {
      problem = fmt::format("rank {}: {}", options.rank, error.what());
    }
    finish(problem);
    wait();  // To a slower rank, a group that closed early would look like a lost peer.
  }

  /// The first problem, or nothing once all ranks have passed.
  std::string wait() {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, kDeadline, [&] { return unfinished_ == 0 || !problem_.empty(); })) {
      problem_ = fmt::format("{} ranks did not finish within {} s", unfinished_, kDeadline.count());
    }
    return problem_;
  }

 private:
  void finish(const std::string& problem) {
    const std::lock_guard lock(mutex_);
    --unfinished_;
    if (problem_.empty()) problem_ = problem;
    changed_.notify_all();
  }

  comm::MemoryStore store_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int unfinished_;
  std::string problem_;
};

SelfTest test_collectives(std::string name, config::Transport transport,
                          const std::vector<c10::Device>& devices) {
  const int ranks = static_cast<int>(devices.size());
  const auto trial = std::make_shared<Trial>(ranks);
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    const comm::GroupOptions options{
        .rank = rank, .world_size = ranks, .device = devices[rank], .transport = transport};
    threads.emplace_back([trial, options] { trial->run_rank(options); });
  }
  std::string problem = trial->wait();
  if (problem.empty()) return {.name = std::move(name), .detail = fmt::format("{} ranks", ranks)};
  for (std::jthread& thread : threads) thread.detach();
  return {.name = std::move(name), .verdict = Verdict::kFailed, .detail = std::move(problem)};
}

}  // namespace

std::vector<SelfTest> run_self_tests(const Gpus& found) {
  std::vector<SelfTest> tests{test_kernels(c10::kCPU)};
  if (found.broken)
    tests.push_back({.name = "finding GPUs", .verdict = Verdict::kFailed, .detail = found.why_none});
  std::vector<c10::Device> gpus;
  for (std::size_t index = 0; index < found.devices.size(); ++index) {
    const c10::Device gpu(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
    try {
      ops::require_gpu(gpu);
      tests.push_back(test_kernels(gpu));
      gpus.push_back(gpu);
    } catch (const Error& error) {
      tests.push_back(
          {.name = "kernels on " + gpu.str(), .verdict = Verdict::kFailed, .detail = error.what()});
    }
  }

  const std::vector<c10::Device> cpus(2, c10::kCPU);
  tests.push_back(test_collectives("collectives over shm", config::Transport::kShm, cpus));
  tests.push_back(test_collectives("collectives over gloo", config::Transport::kGloo, cpus));
  const std::string nccl = "collectives over nccl";
  tests.push_back(
      gpus.size() >= 2
          ? test_collectives(nccl, config::Transport::kNccl, gpus)
          : SelfTest{.name = nccl, .verdict = Verdict::kSkipped, .detail = "needs two GPUs that work"});
  return tests;
}

}  // namespace shardrun::worker
