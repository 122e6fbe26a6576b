#include "worker/control/link.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include <shardrun/v1/control.grpc.pb.h>

#include "proto/channel.h"
#include "proto/convert.h"
#include "proto/names.h"
#include "runtime/base/error.h"
#include "runtime/base/serial_queue.h"

namespace shardrun::worker {
namespace {

using Request = v1::StoreRequest;

class GrpcLink final : public Link {
 public:
  explicit GrpcLink(Options options)
      : options_(std::move(options)),
        channel_(options_.address, options_.token),
        store_(channel_.get()),
        workers_(channel_.get()),
        call_(channel_.new_call()),
        stream_(workers_.Attend(call_.get())),
        assignment_(join()),
        reader_([this] { read_orders(); }) {}

  ~GrpcLink() override {
    close();
    call_->TryCancel();
  }

  const protocol::Assignment& assignment() const override { return assignment_; }
  protocol::Requests requests() const override { return {.saves = saves_, .stop = stop_, .signal = signal_}; }
  bool waits_for_store() const override { return store_waiters_ > 0; }

  void send(const protocol::Report& report) override {
    if (is_open()) write(report, /*receipt=*/0);
  }

  void deliver(const protocol::Report& report) override {
    std::unique_lock lock(mutex_);
    const std::int64_t receipt = ++receipts_asked_;
    if (!closed_) write(report, receipt);
    changed_.wait(lock, [&] { return receipts_given_ >= receipt || closed_; });
  }

  void set(const std::string& key, const std::string& value) override { access(Request::SET, key, value); }
  std::optional<std::string> try_get(const std::string& key) override {
    return access(Request::TRY_GET, key);
  }
  bool erase(const std::string& key) override { return access(Request::ERASE, key).has_value(); }
  std::string get(const std::string& key) override { return access(Request::GET, key).value(); }

  std::int64_t add(const std::string& key, std::int64_t amount) override {
    return std::stoll(access(Request::ADD, key, {}, amount).value());
  }

 private:
  protocol::Assignment join() {
    v1::WorkerMessage message;
    message.mutable_join()->set_generation(options_.generation);
    message.mutable_join()->set_rank(options_.rank);
    stream_->Write(message);
    v1::WorkerOrder order;
    if (!stream_->Read(&order)) {
      throw Error("cannot join the job at {}: {}", options_.address, stream_->Finish().error_message());
    }
    return protocol::decode<protocol::Assignment>(order.assignment());
  }

  void read_orders() {
    for (v1::WorkerOrder order; stream_->Read(&order);) {
      if (order.has_requests()) {
        saves_ = order.requests().saves();
        signal_ = order.requests().signal();
        stop_ = order.requests().stop();
      } else if (order.has_receipt()) {
        const std::lock_guard lock(mutex_);
        receipts_given_ = order.receipt();
        changed_.notify_all();
      }
    }
    // First, so that a worker that waits for a receipt does not go on without one.
    if (is_open()) options_.on_loss();
    close();
  }

  /// Does not block. If the write fails, the reader is about to learn that the stream has ended.
  void write(const protocol::Report& report, std::int64_t receipt) {
    v1::WorkerMessage message;
    protocol::encode(report, *message.mutable_report());
    message.set_receipt(receipt);
    writer_.submit([this, message = std::move(message)] { stream_->Write(message); });
  }

  bool is_open() {
    const std::lock_guard lock(mutex_);
    return !closed_;
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

  std::optional<std::string> access(Request::Operation operation, const std::string& key,
                                    const std::string& value = {}, std::int64_t amount = 0) {
    Request request;
    request.set_generation(options_.generation);
    request.set_operation(operation);
    request.set_key(options_.key_prefix + key);
    request.set_value(value);
    request.set_amount(amount);
    v1::StoreReply reply;
    const int waits = operation == Request::GET ? 1 : 0;
    store_waiters_ += waits;
    const grpc::Status status = store_.Access(channel_.new_call().get(), request, &reply);
    store_waiters_ -= waits;
    if (status.ok()) return reply.has_value() ? std::optional(reply.value()) : std::nullopt;

    const std::string problem = fmt::format("the coordinator's store did not serve the key '{}': {}",
                                            protocol::printable(key, 100), status.error_message());
    const bool ended = status.error_code() == grpc::ABORTED || status.error_code() == grpc::UNAVAILABLE;
    if (ended) throw PeerError("{}", problem);
    throw Error("{}", problem);
  }

  const Options options_;
  const protocol::Channel channel_;
  v1::Store::Stub store_;
  v1::Workers::Stub workers_;
  const std::unique_ptr<grpc::ClientContext> call_;
  const std::unique_ptr<grpc::ClientReaderWriter<v1::WorkerMessage, v1::WorkerOrder>> stream_;
  const protocol::Assignment assignment_;

  std::atomic<std::int64_t> saves_ = 0;
  std::atomic<bool> stop_ = false;
  std::atomic<int> signal_ = 0;
  std::atomic<int> store_waiters_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::int64_t receipts_asked_ = 0;
  std::int64_t receipts_given_ = 0;
  bool closed_ = false;

  std::jthread reader_;
  SerialQueue writer_;
};

}  // namespace

std::unique_ptr<Link> Link::open(Options options) { return std::make_unique<GrpcLink>(std::move(options)); }

}  // namespace shardrun::worker
