#include "runtime/comm/runner.h"

#include <chrono>
#include <optional>
#include <thread>

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/base/profile.h"
#include "runtime/base/serial_queue.h"
#include "runtime/ops/threads.h"

namespace shardrun::comm {
namespace {

class HostWork final : public Work {
 public:
  /// Without `done` it has already finished.
  explicit HostWork(Activity& activity, std::shared_future<void> done = {})
      : activity_(activity), done_(std::move(done)) {}

 private:
  void wait_at(WaitSite /*site*/) override {
    if (!done_.valid()) return;
    const WaitTimer timer(activity_);
    std::exchange(done_, {}).get();
  }

  Activity& activity_;
  std::shared_future<void> done_;
};

class HostRunner final : public Runner {
 public:
  HostRunner(Activity& activity, bool overlap) : activity_(activity) {
    if (!overlap) return;
    queue_.emplace().submit([] {
      // A second OpenMP team would fight the caller's for the cores.
      ops::use_one_thread();
      profile::name_thread("collectives");
    });
  }

  std::unique_ptr<Work> start(std::function<void()> collective) override {
    auto counted = [this, collective = std::move(collective)] {
      ++activity_.reached;
      collective();
      ++activity_.completed;
    };
    if (queue_) return std::make_unique<HostWork>(activity_, queue_->submit(std::move(counted)));
    const WaitTimer timer(activity_);
    counted();
    return std::make_unique<HostWork>(activity_);
  }

  void finish() override {
    if (queue_) HostWork(activity_, queue_->submit([] {})).wait();
  }

 private:
  Activity& activity_;
  std::optional<SerialQueue> queue_;
};

/// The caching allocator reuses a freed block at once on the stream that allocated it. So the tensors
/// are let go only after the stream that started the collective, too, has been made to wait for it.
class StreamWork final : public Work {
 public:
  StreamWork(std::function<void()> tensors, c10::Stream origin, StreamEvent done)
      : tensors_(std::move(tensors)), origin_(origin), done_(std::move(done)) {}

  ~StreamWork() override {
    try {
      if (tensors_) wait_at(WaitSite::current());
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a failed device fails its next call too.
    }
  }

 private:
  void wait_at(WaitSite site) override {
    done_.block_current_stream(site);
    if (tensors_ && current_stream(origin_.device()) != origin_) done_.block(origin_);
    tensors_ = nullptr;
  }

  std::function<void()> tensors_;
  c10::Stream origin_;
  StreamEvent done_;
};

class StreamRunner final : public Runner {
 public:
  StreamRunner(c10::Device device, Activity& activity, std::function<void()> watch)
      : stream_(c10::impl::VirtualGuardImpl(device.type())
                    .getStreamFromGlobalPool(device, /*isHighPriority=*/true)),
        activity_(activity),
        watch_(std::move(watch)) {
    // A new thread starts on device 0, and would create a context there.
    watcher_.submit(
        [device = stream_.device()] { c10::impl::VirtualGuardImpl(device.type()).setDevice(device); });
  }

  ~StreamRunner() override { stopping_ = true; }

  std::unique_ptr<Work> start(std::function<void()> collective) override {
    const c10::Stream origin = current_stream(stream_.device());
    StreamEvent(origin).block(stream_);
    count_when_passed(StreamEvent(stream_), activity_.reached);
    {
      const c10::StreamGuard guard(stream_);
      collective();
    }
    latest_ = StreamEvent(stream_);
    count_when_passed(latest_, activity_.completed);
    return std::make_unique<StreamWork>(std::move(collective), origin, latest_);
  }

  void finish() override { latest_.block_host(); }
  StreamEvent latest() const override { return latest_; }

 private:
  /// Polls, because waiting on an event cannot be interrupted and a host callback stalls the stream.
  void count_when_passed(StreamEvent event, std::atomic<std::int64_t>& counter) {
    watcher_.submit([this, event = std::move(event), &counter] {
      while (!event.passed()) {
        if (stopping_) return;
        watch_();
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
      ++counter;
    });
  }

  c10::Stream stream_;
  Activity& activity_;
  std::function<void()> watch_;
  StreamEvent latest_;
  std::atomic<bool> stopping_ = false;
  SerialQueue watcher_;
};

}  // namespace

std::unique_ptr<Runner> host_runner(Activity& activity, bool overlap) {
  return std::make_unique<HostRunner>(activity, overlap);
}

std::unique_ptr<Runner> stream_runner(c10::Device device, Activity& activity, std::function<void()> watch) {
  return std::make_unique<StreamRunner>(device, activity, std::move(watch));
}

}  // namespace shardrun::comm
