#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <utility>

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include "launcher/coordinator/host.h"

namespace shardrun::launcher {

/// Has the host's thread run `serve`, which must finish the call, now or later. A call that is not
/// `admitted` ends with that status.
inline grpc::ServerUnaryReactor* answer(Host& host, grpc::CallbackServerContext& context,
                                        const grpc::Status& admitted,
                                        std::function<void(grpc::ServerUnaryReactor&)> serve) {
  grpc::ServerUnaryReactor* call = context.DefaultReactor();
  if (admitted.ok()) {
    host.post([call, serve = std::move(serve)] { serve(*call); });
  } else {
    call->Finish(admitted);
  }
  return call;
}

/// The server's end of a two-way stream. gRPC's reactions only post to the host's thread, where all
/// else happens. It deletes itself after on_close.
template <typename In, typename Out>
class Stream : public grpc::ServerBidiReactor<In, Out> {
 public:
  explicit Stream(Host& host) : host_(host) {}

  /// Call it once, from the method's handler. A stream that is not `admitted` ends with that status.
  Stream* start(const grpc::Status& admitted) {
    if (admitted.ok()) {
      this->StartRead(&incoming_);
    } else {
      this->Finish(admitted);
    }
    return this;
  }

  void send(Out message) {
    if (ending_) return;
    outbox_.push_back(std::move(message));
    if (outbox_.size() == 1) this->StartWrite(&outbox_.front());
  }

  /// Ends the stream after the write in flight, if any.
  void end(const grpc::Status& status) {
    if (ending_) return;
    ending_ = status;
    if (outbox_.empty()) this->Finish(status);
  }

 protected:
  virtual void on_message(const In& message) = 0;
  virtual void on_close() = 0;

 private:
  void OnReadDone(bool ok) override {
    host_.post([this, ok] {
      if (ok && !ending_) on_message(incoming_);
      if (!ok) end(grpc::Status::OK);
      if (!ending_) this->StartRead(&incoming_);
    });
  }

  void OnWriteDone(bool ok) override {
    host_.post([this, ok] {
      outbox_.pop_front();
      if (!ok && !ending_) ending_ = grpc::Status::CANCELLED;
      if (ending_) {
        this->Finish(*ending_);
      } else if (!outbox_.empty()) {
        this->StartWrite(&outbox_.front());
      }
    });
  }

  void OnDone() override {
    host_.post([this] {
      on_close();
      delete this;
    });
  }

  Host& host_;
  In incoming_;
  /// The first is being written.
  std::deque<Out> outbox_;
  std::optional<grpc::Status> ending_;
};

}  // namespace shardrun::launcher
