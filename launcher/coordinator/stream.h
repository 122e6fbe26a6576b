#pragma once

#include <deque>
#include <optional>
#include <utility>

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include "launcher/coordinator/served_job.h"

namespace shardrun::launcher {

/// The server's end of a two-way stream. gRPC's reactions only post to the job's thread, where all
/// else happens. It deletes itself after on_close.
template <typename In, typename Out>
class Stream : public grpc::ServerBidiReactor<In, Out> {
 public:
  /// gRPC holds the first read back until the method's handler has returned the stream.
  explicit Stream(ServedJob& job) : job_(job) { this->StartRead(&incoming_); }

  void send(Out message) {
    if (ending_) return;
    outbox_.push_back(std::move(message));
    if (outbox_.size() == 1) this->StartWrite(&outbox_.front());
  }

  /// Undoes pause().
  void resume() {
    if (std::exchange(paused_, false) && !ending_) this->StartRead(&incoming_);
  }

  /// Ends the stream once what has been sent is written.
  void end(const grpc::Status& status) {
    if (ending_) return;
    ending_ = status;
    if (outbox_.empty()) this->Finish(status);
  }

 protected:
  virtual void on_message(const In& message) = 0;
  virtual void on_close() = 0;

  /// For on_message: leaves the next message unread, which in time holds its sender up.
  void pause() { paused_ = true; }

 private:
  void OnReadDone(bool ok) override {
    job_.post([this, ok] {
      if (ok && !ending_) on_message(incoming_);
      if (!ok) end(grpc::Status::OK);
      if (!ending_ && !paused_) this->StartRead(&incoming_);
    });
  }

  void OnWriteDone(bool ok) override {
    job_.post([this, ok] {
      outbox_.pop_front();
      if (!ok) outbox_.clear();
      if (!ok && !ending_) ending_ = grpc::Status::CANCELLED;
      if (!outbox_.empty()) {
        this->StartWrite(&outbox_.front());
      } else if (ending_) {
        this->Finish(*ending_);
      }
    });
  }

  void OnDone() override {
    job_.post([this] {
      on_close();
      delete this;
    });
  }

  ServedJob& job_;
  In incoming_;
  /// The first is being written.
  std::deque<Out> outbox_;
  std::optional<grpc::Status> ending_;
  bool paused_ = false;
};

}  // namespace shardrun::launcher
