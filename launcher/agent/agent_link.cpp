#include "launcher/agent/agent_link.h"

#include <future>

#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

constexpr std::size_t kRoom = 64;

}  // namespace

AgentLink::AgentLink(const std::string& address, const std::string& token)
    : channel_(address, token), stub_(channel_.get()), call_(channel_.new_call()) {}

v1::AgentOrder AgentLink::join(const v1::AgentMessage& application, Seconds patience) {
  std::future<std::optional<v1::AgentOrder>> answer = std::async(std::launch::async, [&] {
    stream_ = stub_.Attend(call_.get());
    stream_->Write(application);
    return read();
  });
  const bool late = answer.wait_for(patience) == std::future_status::timeout;
  if (late) call_->TryCancel();
  const std::optional<v1::AgentOrder> first = answer.get();
  if (late) throw Error("it did not answer in {:g} s", patience.count());
  if (!first) {
    const grpc::Status status = stream_->Finish();
    // gRPC's account of a failed handshake is a paragraph.
    throw Error("{}", status.error_code() == grpc::UNAVAILABLE
                          ? "it has other credentials, or is no coordinator"
                          : status.error_message());
  }
  return *first;
}

std::optional<v1::AgentOrder> AgentLink::read() {
  v1::AgentOrder order;
  return stream_->Read(&order) ? std::optional(std::move(order)) : std::nullopt;
}

void AgentLink::send(v1::AgentMessage message) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  ++unsent_;
  writer_.submit([this, message = std::move(message)] {
    // After a failure the reader is about to learn that the stream has ended.
    stream_->Write(message);
    const std::lock_guard written(mutex_);
    --unsent_;
    changed_.notify_all();
  });
}

void AgentLink::await_room() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return unsent_ < kRoom || closed_; });
}

bool AgentLink::renew(const v1::AgentOrder::Welcome& welcome, Seconds patience) {
  grpc::ClientContext call;
  call.AddMetadata(protocol::kAuthorizationKey, protocol::bearer(welcome.token()));
  call.set_deadline(std::chrono::system_clock::now() +
                    std::chrono::floor<std::chrono::system_clock::duration>(patience));
  v1::RenewRequest request;
  request.set_agent(welcome.agent());
  std::unique_lock lock(mutex_);
  if (closed_) return false;
  renewal_ = &call;
  lock.unlock();
  v1::RenewReply reply;
  const bool renewed = stub_.Renew(&call, request, &reply).ok();
  lock.lock();
  renewal_ = nullptr;
  return renewed;
}

void AgentLink::cancel() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
  call_->TryCancel();
  if (renewal_ != nullptr) renewal_->TryCancel();
}

}  // namespace shardrun::launcher
