#include "launcher/coordinator/job_service.h"

#include <atomic>
#include <chrono>
#include <future>

#include <boost/scope/scope_exit.hpp>
#include <shardrun/v1/job.grpc.pb.h>

#include "launcher/api/logs.h"
#include "launcher/security/access.h"
#include "proto/convert.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

using namespace std::chrono_literals;
using Context = grpc::CallbackServerContext;
using Job = v1::Job;

constexpr int kMaxStreamsOfAKind = 64;
/// How long a stream goes on waiting for events after its reader has left.
constexpr auto kCancelDelay = 250ms;

grpc::Status too_many_streams() {
  return {grpc::RESOURCE_EXHAUSTED, fmt::format("{} such streams are open already", kMaxStreamsOfAKind)};
}

void remove_logs(v1::JobStatus& status) {
  for (v1::Fault& fault : *status.mutable_faults()) fault.clear_log_tail();
}

void remove_logs(v1::JobEvent& event) {
  if (event.has_fault()) event.mutable_fault()->clear_log_tail();
  if (event.has_ended()) remove_logs(*event.mutable_ended());
}

/// The short calls pass to the job's thread. Each stream has a thread of its own and one message in
/// flight, so a slow reader or a slow disk holds up nothing else, and nothing piles up for it.
class JobService final : public Job::WithCallbackMethod_GetStatus<
                             Job::WithCallbackMethod_Save<Job::WithCallbackMethod_Stop<Job::Service>>> {
 public:
  JobService(ServedJob& job, Credentials credentials, const Journal& journal)
      : job_(job), credentials_(std::move(credentials)), journal_(journal) {}

 private:
  grpc::ServerUnaryReactor* GetStatus(Context* context, const v1::GetStatusRequest*,
                                      v1::JobStatus* reply) override {
    return serve(*context, std::nullopt, *reply);
  }
  grpc::ServerUnaryReactor* Save(Context* context, const v1::SaveRequest*, v1::JobStatus* reply) override {
    return serve(*context, SaveAsked{}, *reply);
  }
  grpc::ServerUnaryReactor* Stop(Context* context, const v1::StopRequest*, v1::JobStatus* reply) override {
    return serve(*context, StopAsked{"stop request"}, *reply);
  }

  grpc::Status Watch(grpc::ServerContext* context, const v1::WatchRequest* request,
                     grpc::ServerWriter<v1::JobEvent>* out) override {
    const boost::scope::scope_exit leave([this] { --watchers_; });
    if (++watchers_ > kMaxStreamsOfAKind) return too_many_streams();
    const bool with_logs = is_owner(*context);
    const std::int64_t newest = journal_.newest();
    std::int64_t seen = std::clamp<std::int64_t>(request->after(), 0, newest);
    if (request->has_tail()) seen = std::max<std::int64_t>(seen, newest - request->tail());
    // The reader now knows that it will hear of the job's end.
    out->SendInitialMetadata();
    while (!(request->replay_only() && seen >= newest) && !journal_.ends_with(seen)) {
      std::optional<v1::JobEvent> event = journal_.next_after(seen, kCancelDelay);
      if (context->IsCancelled()) return grpc::Status::CANCELLED;
      if (!event) continue;
      seen = event->sequence();
      if (!with_logs) remove_logs(*event);
      if (!out->Write(*event)) return grpc::Status::CANCELLED;
    }
    return grpc::Status::OK;
  }

  grpc::Status GetLogs(grpc::ServerContext* context, const v1::GetLogsRequest* request,
                       grpc::ServerWriter<v1::LogChunk>* out) override {
    const boost::scope::scope_exit leave([this] { --log_readers_; });
    if (++log_readers_ > kMaxStreamsOfAKind) return too_many_streams();
    LogsOptions options{.follow = request->follow()};
    if (request->has_rank()) options.rank = request->rank();
    if (request->has_tail()) options.tail = request->tail();
    const auto may_grow = [&] { return !journal_.has_ended() && !context->IsCancelled(); };
    const auto send = [&](int rank, std::string_view text) {
      v1::LogChunk chunk;
      chunk.set_rank(rank);
      chunk.set_text(text);
      if (!out->Write(chunk)) throw Error("the reader has left");
    };
    try {
      read_logs(output_dir(), options, may_grow, send);
    } catch (const InputError& error) {
      return {grpc::NOT_FOUND, error.what()};
    } catch (const std::exception& error) {
      return {grpc::ABORTED, error.what()};
    }
    return grpc::Status::OK;
  }

  grpc::ServerUnaryReactor* serve(Context& context, const std::optional<Event>& event, v1::JobStatus& reply) {
    grpc::ServerUnaryReactor* call = context.DefaultReactor();
    job_.post([this, call, event, &reply, with_logs = is_owner(context)] {
      if (event) job_.handle(*event);
      protocol::encode(job_.status(), reply);
      if (!with_logs) remove_logs(reply);
      call->Finish(grpc::Status::OK);
    });
    return call;
  }

  /// Blocks until the job's thread answers.
  std::string output_dir() {
    const auto answer = std::make_shared<std::promise<std::string>>();
    job_.post([this, answer] { answer->set_value(job_.status().output_dir); });
    return answer->get_future().get();
  }

  bool is_owner(const grpc::ServerContextBase& context) const {
    const auto entry = context.client_metadata().find(protocol::kAuthorizationKey);
    return entry != context.client_metadata().end() &&
           identify({entry->second.data(), entry->second.size()}, credentials_) == Bearer::kOwner;
  }

  ServedJob& job_;
  const Credentials credentials_;
  const Journal& journal_;
  std::atomic<int> watchers_ = 0;
  std::atomic<int> log_readers_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> make_job_service(ServedJob& job, const Credentials& credentials,
                                                const Journal& journal) {
  return std::make_unique<JobService>(job, credentials, journal);
}

}  // namespace shardrun::launcher
