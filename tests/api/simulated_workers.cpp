// Joins a job as all of its ranks, each with the worker's own client and a connection of its own.
//
//   SHARDRUN_COORDINATOR=... SHARDRUN_TOKEN=... simulated-workers RANKS
//
// It prints how many seconds the ranks took to meet. Then they send heartbeats, and rank 0 a step a second,
// until the coordinator goes away.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <latch>
#include <thread>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <sys/resource.h>

#include "proto/worker_process.h"
#include "worker/control/link.h"

namespace shardrun::worker {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr std::size_t kAddressBytes = 128;

/// Each rank publishes its address, waits for all to have done so, and fetches rank 0's and its neighbour's.
void meet(Link& link) {
  const protocol::Assignment& self = link.assignment();
  const auto address_key = [](int rank) { return fmt::format("address/{}", rank); };
  link.set(address_key(self.rank), std::string(kAddressBytes, 'a'));
  if (link.add("arrived", 1) == self.world_size) link.set("all arrived", "");
  link.get("all arrived");
  link.get(address_key(0));
  link.get(address_key((self.rank + 1) % self.world_size));
}

[[noreturn]] void train(Link& link) {
  const protocol::Assignment& self = link.assignment();
  const Seconds interval(self.heartbeat_seconds);
  const Clock::time_point began = Clock::now();
  if (self.rank == 0) link.send(protocol::TrainingBegan{.total_steps = 1'000'000});
  // Spread evenly, each heartbeat wakes the coordinator by itself, which is the dearest case.
  std::this_thread::sleep_for(interval * self.rank / self.world_size);
  for (std::int64_t reported = 0;; std::this_thread::sleep_for(interval)) {
    const double age = Seconds(Clock::now() - began).count();
    const std::int64_t step = static_cast<std::int64_t>(age) + 1;
    link.send(protocol::Heartbeat{
        .position = {protocol::Phase::kBackward, step}, .moves = step, .rounds = step, .seconds = age});
    if (self.rank == 0 && std::exchange(reported, step) != step)
      link.send(
          protocol::StepMetrics{.step = step, .loss = 1.0 / step, .tokens = 1 << 20, .step_seconds = 1});
  }
}

[[noreturn]] void simulate(int rank, std::latch& start, std::latch& met) {
  try {
    start.wait();
    const std::unique_ptr<Link> link = Link::open({.address = std::getenv(protocol::kAddressVariable),
                                                   .token = std::getenv(protocol::kTokenVariable),
                                                   .rank = rank,
                                                   .on_loss = [] { std::_Exit(0); }});
    meet(*link);
    met.count_down();
    train(*link);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
    std::_Exit(1);
  }
}

}  // namespace
}  // namespace shardrun::worker

int main(int argc, char** argv) {
  using namespace shardrun;
  if (argc != 2 || std::getenv(protocol::kAddressVariable) == nullptr ||
      std::getenv(protocol::kTokenVariable) == nullptr)
    return 2;
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &descriptors);

  const int ranks = std::stoi(argv[1]);
  std::latch start(1);
  std::latch met(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    threads.emplace_back([&, rank] { worker::simulate(rank, start, met); });
  const auto began = worker::Clock::now();
  start.count_down();
  met.wait();
  std::printf("%.3f\n", worker::Seconds(worker::Clock::now() - began).count());
  std::fflush(stdout);
}
