#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

namespace shardrun {

/// Runs tasks in order on a thread of its own. Once one has thrown, the later ones do not run, and
/// fail with the same exception.
class SerialQueue {
 public:
  SerialQueue() : thread_([this] { serve(); }) {}

  /// Finishes the task under way and drops the rest.
  ~SerialQueue() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

  /// What the task captured is destroyed before the future is ready.
  std::shared_future<void> submit(std::function<void()> run) {
    Task task{.run = std::move(run)};
    std::shared_future<void> done = task.done.get_future();
    {
      const std::lock_guard lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    changed_.notify_one();
    return done;
  }

 private:
  struct Task {
    std::function<void()> run;
    std::promise<void> done;
  };

  bool take(Task& task) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (stopping_) return false;
    task = std::move(tasks_.front());
    tasks_.pop_front();
    return true;
  }

  void serve() {
    std::exception_ptr failure;
    for (Task task; take(task);) {
      try {
        if (!failure) task.run();
      } catch (...) {
        failure = std::current_exception();
      }
      task.run = nullptr;
      failure ? task.done.set_exception(failure) : task.done.set_value();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shardrun
