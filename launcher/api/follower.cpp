#include "launcher/api/follower.h"

#include <shardrun/v1/job.grpc.pb.h>

#include "proto/convert.h"

namespace shardrun::launcher {
namespace {

constexpr std::size_t kMaxSteps = 1 << 16;
constexpr std::chrono::seconds kEndPatience{3};

}  // namespace

Follower::Follower(const protocol::Channel& channel, Replay replay, std::chrono::seconds patience)
    : call_(channel.new_call()), reader_([this, channel, replay] { read(channel, replay); }) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, patience, [&] { return answered_; });
}

Follower::~Follower() { call_->TryCancel(); }

RecentSteps Follower::steps() const {
  const std::lock_guard lock(mutex_);
  return steps_;
}

std::optional<protocol::JobStatus> Follower::last_status() const {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kEndPatience, [&] { return over_; });
  return last_status_;
}

void Follower::read(const protocol::Channel& channel, Replay replay) {
  v1::WatchRequest request;
  // If the job has just ended, its last event says so.
  if (replay == Replay::kNothing) request.set_tail(1);
  v1::Job::Stub job(channel.get());
  const auto stream = job.Watch(call_.get(), request);
  stream->WaitForInitialMetadata();
  raise(answered_);
  for (v1::JobEvent event; stream->Read(&event);) {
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
  stream->Finish();
  raise(over_);
}

void Follower::raise(bool& flag) {
  const std::lock_guard lock(mutex_);
  flag = true;
  changed_.notify_all();
}

}  // namespace shardrun::launcher
