// Stands in for shardrun-worker in the control plane's tests: the same protocol, with the store for
// its collectives and no LibTorch. Its checkpoint is a file that holds the step.
//
//   FAKE_STEP_SECONDS   how long a step takes
//   FAKE_REFUSE         fail with this bad input before training
//   FAKE_CHILD          start a child, and write its pid to child-RANK in the output folder

#include <chrono>
#include <cstdlib>
#include <fstream>
#include <thread>

#include <unistd.h>

#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "worker/control/control.h"

namespace shardrun::worker {
namespace {

class FakeTrainer {
 public:
  explicit FakeTrainer(Control& control)
      : control_(control),
        self_(control.assignment()),
        job_(config::resolve(self_.job, {self_.world_size})) {}

  void run() {
    control_.enter(Phase::kLoading, 0);
    if (const char* cause = std::getenv("FAKE_REFUSE")) throw InputError("{}", cause);
    if (std::getenv("FAKE_CHILD") != nullptr) start_child();
    control_.note(fmt::format("fake worker with {} threads", std::getenv("OMP_NUM_THREADS")));
    std::int64_t step = 0;
    std::ifstream(job_.output_dir / "fake-checkpoint") >> step;
    agree({});
    if (self_.rank == 0) control_.begin_training({step, job_.max_steps});
    // A fake's steps take no time, so a fault could otherwise overtake that report.
    control_.flush();

    Requests agreed;
    while (step < job_.max_steps && !agreed.stop) {
      train(++step);
      const std::int64_t saves_before = agreed.saves;
      agreed = agree(control_.requests());
      if (self_.rank == 0)
        control_.report_step({.step = step, .loss = 1.0 / step, .tokens = 8, .step_seconds = 0.01});
      if (agreed.stop || agreed.saves > saves_before || step % static_cast<int>(job_.save.steps) == 0)
        save(step);
    }
    control_.finish(agreed.stop ? Outcome::kStopped : Outcome::kSucceeded,
                    {{"train_loss", 0.5}, {"train_samples", 8}});
  }

 private:
  void start_child() const {
    const pid_t child = ::fork();
    if (child == 0) {
      while (true) ::pause();
    }
    write_file_atomically(job_.output_dir / fmt::format("child-{}", self_.rank), std::to_string(child));
  }

  void train(std::int64_t step) {
    for (const Phase phase : {Phase::kData, Phase::kForward, Phase::kBackward, Phase::kOptimizer}) {
      control_.enter(phase, step);
    }
    if (const char* seconds = std::getenv("FAKE_STEP_SECONDS")) {
      std::this_thread::sleep_for(std::chrono::duration<double>(std::stod(seconds)));
    }
  }

  /// The most that any rank has been asked.
  Requests agree(const Requests& mine) {
    const auto entered = std::chrono::steady_clock::now();
    const std::string round = std::to_string(++control_.activity().rounds);
    KeyValueStore& store = control_.store();
    if (mine.stop) store.set(round + "/stop", "");
    if (self_.rank == 0) store.set(round + "/saves", std::to_string(mine.saves));
    if (store.add(round + "/arrived", 1) == self_.world_size) store.set(round + "/all", "");
    store.get(round + "/all");
    control_.activity().waited_nanoseconds += (std::chrono::steady_clock::now() - entered).count();
    return {.saves = std::stoll(store.get(round + "/saves")),
            .stop = store.try_get(round + "/stop").has_value()};
  }

  void save(std::int64_t step) {
    control_.enter(Phase::kSaving, step);
    if (self_.rank != 0 || self_.command == Command::kVerify) return;
    control_.flush();
    write_file_atomically(job_.output_dir / "fake-checkpoint", std::to_string(step));
    control_.report_checkpoint({step, fmt::format("{}/checkpoint-{}", job_.output_dir.string(), step)});
  }

  Control& control_;
  const Assignment& self_;
  const config::Job job_;
};

}  // namespace
}  // namespace shardrun::worker

int main(int argc, char** argv) {
  using namespace shardrun;
  if (argc != 2 || std::string_view(argv[1]) != "job") {
    for (int i = 1; i < argc; ++i) fmt::print("{}\n", argv[i]);
    return 0;
  }
  std::unique_ptr<worker::Control> control;
  try {
    control = worker::join_job();
    worker::FakeTrainer(*control).run();
    return 0;
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", control ? "" : error.what());
    auto failure = worker::Failure::kError;
    if (dynamic_cast<const InputError*>(&error) != nullptr) failure = worker::Failure::kBadInput;
    if (dynamic_cast<const PeerError*>(&error) != nullptr) failure = worker::Failure::kLostPeer;
    if (control) control->fail(failure, error.what());
    return 1;
  }
}
