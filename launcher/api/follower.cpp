#include "launcher/api/follower.h"

#include <condition_variable>
#include <mutex>
#include <thread>

#include <shardrun/v1/job.grpc.pb.h>

#include "proto/convert.h"

namespace shardrun::launcher {
namespace {

constexpr std::size_t kMaxSteps = 1 << 16;
constexpr std::chrono::seconds kEndPatience{3};

class StreamFollower final : public Follower {
 public:
  StreamFollower(const protocol::Channel& channel, Replay replay, std::chrono::seconds patience)
      : job_(channel.get()), call_(channel.new_call()), reader_([this, replay] { read(replay); }) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, patience, [&] { return answered_; });
  }

  ~StreamFollower() override { call_->TryCancel(); }

  RecentSteps steps() const override {
    const std::lock_guard lock(mutex_);
    return steps_;
  }

  std::optional<protocol::JobStatus> last_status() const override {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kEndPatience, [&] { return over_; });
    return last_status_;
  }

 private:
  void read(Replay replay) {
    v1::WatchRequest request;
    // If the job has just ended, its last event says so.
    if (replay == Replay::kNothing) request.set_tail(1);
    const auto stream = job_.Watch(call_.get(), request);
    stream->WaitForInitialMetadata();
    raise(answered_);
    for (v1::JobEvent event; stream->Read(&event);) take(event);
    stream->Finish();
    raise(over_);
  }

  void raise(bool& flag) {
    const std::lock_guard lock(mutex_);
    flag = true;
    changed_.notify_all();
  }

  void take(const v1::JobEvent& event) {
    const std::lock_guard lock(mutex_);
    if (event.has_ended()) {
      last_status_ = protocol::decode<protocol::JobStatus>(event.ended());
    } else if (event.has_training_began()) {
      while (!steps_.empty() && steps_.back().step > event.training_began().finished_steps())
        steps_.pop_back();
    } else if (event.has_step()) {
      steps_.push_back(protocol::decode<protocol::StepMetrics>(event.step()));
      if (steps_.size() > kMaxSteps) steps_.pop_front();
    }
  }

  v1::Job::Stub job_;
  const std::unique_ptr<grpc::ClientContext> call_;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  bool answered_ = false;
  bool over_ = false;
  RecentSteps steps_;
  std::optional<protocol::JobStatus> last_status_;

  std::jthread reader_;
};

}  // namespace

std::unique_ptr<Follower> Follower::start(const protocol::Channel& channel, Replay replay,
                                          std::chrono::seconds patience) {
  return std::make_unique<StreamFollower>(channel, replay, patience);
}

}  // namespace shardrun::launcher
