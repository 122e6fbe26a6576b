#include "runtime/zero/dispatch/engine_lock.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <utility>

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <torch/csrc/autograd/graph_task.h>

namespace shardrun::zero {
namespace {

/// How often this thread has taken the lock, and how often it has lent it out.
thread_local int lock_depth = 0;
thread_local int own_loans = 0;

void wait_plainly(c10::function_ref<void()> wait) { wait(); }

std::atomic<bool> lock_enabled = false;
std::optional<c10::Device> gpu_under_lock;
std::atomic<void (*)(c10::function_ref<void()>)> wait_for_lock = &wait_plainly;

/// A ticket lock. With a plain mutex, a thread that reads weights in a loop could starve the training.
class Turns {
 public:
  /// It is never destroyed, since other threads may wait in it while the process exits.
  static Turns& all() {
    static Turns* turns = [] {
      // The thread that holds the lock does not exist in a forked process.
      ::pthread_atfork(nullptr, nullptr, [] { turns = new Turns(/*taken=*/lock_depth > 0); });
      return new Turns(/*taken=*/false);
    }();
    return *turns;
  }

  void take(bool after_loans) {
    const bool parallel = at::in_parallel_region();
    if (const std::scoped_lock guard(mutex_); serving_ == next_ && !(after_loans && loans_ > 0)) {
      ++next_;
      taken_in_parallel_ = parallel;
      return;
    }
    // Python may end a daemon thread as it returns from the wait.
    bool taken = false;
    auto undo = c10::make_scope_exit([&] {
      if (taken) pass_on();
    });
    wait_for_lock.load()([&] {
      wait_for_turn(after_loans, parallel);
      taken = true;
    });
    undo.release();
  }

  void pass_on() {
    const std::scoped_lock guard(mutex_);
    if (++serving_ != next_) changed_.notify_all();
  }

  void count_loan(int change) {
    const std::scoped_lock guard(mutex_);
    loans_ += change;
    changed_.notify_all();
  }

  bool taken_outside_parallel_region() {
    const std::scoped_lock guard(mutex_);
    return serving_ != next_ && !taken_in_parallel_;
  }

 private:
  explicit Turns(bool taken) : next_(taken ? 1 : 0), loans_(own_loans) {}

  void wait_for_turn(bool after_loans, bool parallel) {
    std::unique_lock guard(mutex_);
    while (true) {
      changed_.wait(guard, [&] { return !after_loans || loans_ == 0; });
      const std::uint64_t ticket = next_++;
      changed_.wait(guard, [&] { return serving_ == ticket; });
      if (!after_loans || loans_ == 0) break;
      ++serving_;
      changed_.notify_all();
    }
    taken_in_parallel_ = parallel;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t serving_ = 0;
  std::uint64_t next_;
  int loans_;
  bool taken_in_parallel_ = false;
};

void enter_lock(EngineLock::For purpose) {
  if (lock_depth == 0) {
    Turns::all().take(/*after_loans=*/purpose == EngineLock::For::kCall && own_loans == 0 &&
                      torch::autograd::get_current_graph_task_id() < 0);
  }
  ++lock_depth;
}

}  // namespace

EngineLock::EngineLock(For purpose)
    : held_(lock_enabled), device_(held_ && lock_depth == 0 ? gpu_under_lock : std::nullopt) {
  if (held_) enter_lock(purpose);
}

EngineLock::~EngineLock() {
  if (held_ && --lock_depth == 0) Turns::all().pass_on();
}

bool EngineLock::works_for_holder() {
  return lock_depth == 0 && at::in_parallel_region() && Turns::all().taken_outside_parallel_region();
}

void EngineLock::enable(c10::Device device) {
  if (!device.is_cpu()) gpu_under_lock = device;
  lock_enabled = true;
}

void EngineLock::set_waiting(void (*wait)(c10::function_ref<void()>)) { wait_for_lock = wait; }

void EngineLock::keep_forever() { enter_lock(For::kCall); }

LentEngineLock::LentEngineLock() : depth_(std::exchange(lock_depth, 0)) {
  if (depth_ == 0) return;
  ++own_loans;
  Turns::all().count_loan(1);
  Turns::all().pass_on();
}

LentEngineLock::~LentEngineLock() {
  if (depth_ == 0) return;
  Turns::all().take(/*after_loans=*/false);
  Turns::all().count_loan(-1);
  --own_loans;
  lock_depth = depth_;
}

}  // namespace shardrun::zero
