// Joins a job as all of its ranks, each with the worker's own client and a connection of its own.
//
//   SHARDRUN_COORDINATOR=... SHARDRUN_TOKEN=... simulated-workers RANKS
//
// Each sends heartbeats from when it has joined. It prints how many seconds the ranks took for their
// rendezvous, and then rank 0 also reports steps, until the coordinator goes away.

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <latch>
#include <thread>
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
void rendezvous(Link& link) {
  const protocol::Assignment& self = link.assignment();
  const auto address_key = [](int rank) { return fmt::format("address/{}", rank); };
  link.set(address_key(self.rank), std::string(kAddressBytes, 'a'));
  if (link.add("arrived", 1) == self.world_size) link.set("all arrived", "");
  link.get("all arrived");
  link.get(address_key(0));
  link.get(address_key((self.rank + 1) % self.world_size));
}

/// The ranks' links, each null until its rank has joined. They last as long as the process.
using Links = std::vector<std::atomic<Link*>>;

void join_and_rendezvous(int rank, Links& links) {
  try {
    links[rank] = Link::open({.address = std::getenv(protocol::kAddressVariable),
                              .token = std::getenv(protocol::kTokenVariable),
                              .rank = rank,
                              .on_loss = [] { std::_Exit(0); }})
                      .release();
    rendezvous(*links[rank]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
    std::_Exit(1);
  }
}

/// One from each rank that has joined. Spread evenly, each wakes the coordinator by itself, which is the
/// dearest case.
void send_heartbeats(const Links& links, const protocol::Position& position) {
  Clock::time_point due = Clock::now();
  Seconds interval(1);
  for (Link* link : links) {
    if (link != nullptr) {
      interval = Seconds(link->assignment().heartbeat_seconds);
      link->send(protocol::Heartbeat{.position = position, .moves = position.step, .rounds = position.step});
    }
    due += std::chrono::duration_cast<Clock::duration>(interval / links.size());
    std::this_thread::sleep_until(due);
  }
}

/// Returns how long it took.
Seconds gather(Links& links) {
  const std::jthread heart([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) send_heartbeats(links, {});
  });
  std::latch start(1);
  std::vector<std::jthread> ranks;
  ranks.reserve(links.size());
  for (int rank = 0; rank < std::ssize(links); ++rank) {
    ranks.emplace_back([&, rank] {
      start.wait();
      join_and_rendezvous(rank, links);
    });
  }
  const Clock::time_point began = Clock::now();
  start.count_down();
  ranks.clear();
  return Clock::now() - began;
}

[[noreturn]] void train(const Links& links) {
  Link& leader = *links.front();
  leader.send(protocol::TrainingBegan{.total_steps = 1'000'000});
  for (std::int64_t step = 1;; ++step) {
    send_heartbeats(links, {protocol::Phase::kBackward, step});
    leader.send(
        protocol::StepMetrics{.step = step, .loss = 1.0 / step, .tokens = 1 << 20, .step_seconds = 1});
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

  worker::Links links(std::stoi(argv[1]));
  std::printf("%.3f\n", worker::gather(links).count());
  std::fflush(stdout);
  worker::train(links);
}
