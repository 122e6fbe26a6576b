#include "launcher/coordinator/server.h"

#include <chrono>
#include <map>

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <shardrun/v1/control.grpc.pb.h>

#include "launcher/coordinator/stream.h"
#include "proto/channel.h"
#include "proto/convert.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

using Context = grpc::CallbackServerContext;

constexpr const char* kLoopback = "127.0.0.1";

class WorkerStream;
class AgentStream;

/// What the services share. The maps belong to the host's thread.
struct Switchboard {
  Server::Host& host;
  const std::string authorization;
  /// By rank, and by node.
  std::map<int, WorkerStream*> workers;
  std::map<int, AgentStream*> agents;

  grpc::Status authenticate(const Context& context) const {
    const auto entry = context.client_metadata().find(protocol::kAuthorizationKey);
    if (entry != context.client_metadata().end() && entry->second.size() == authorization.size()) {
      // In constant time.
      unsigned difference = 0;
      for (std::size_t i = 0; i < authorization.size(); ++i)
        difference |= authorization[i] ^ entry->second.data()[i];
      if (difference == 0) return grpc::Status::OK;
    }
    return {grpc::UNAUTHENTICATED, "the call does not carry this job's token"};
  }

  /// Has the host's thread run `serve`, which must finish the call, now or later.
  grpc::ServerUnaryReactor* answer(Context& context,
                                   std::function<void(grpc::ServerUnaryReactor&)> serve) const {
    grpc::ServerUnaryReactor* call = context.DefaultReactor();
    if (const grpc::Status admitted = authenticate(context); !admitted.ok()) {
      call->Finish(admitted);
    } else {
      host.post([call, serve = std::move(serve)] { serve(*call); });
    }
    return call;
  }
};

class WorkerStream final : public Stream<v1::WorkerMessage, v1::WorkerOrder> {
 public:
  explicit WorkerStream(Switchboard& board) : Stream(board.host), board_(board) {}

  int generation() const { return generation_; }

 private:
  void on_message(const v1::WorkerMessage& message) override {
    if (!rank_) {
      join(message);
      return;
    }
    if (const auto report = protocol::decode(message))
      board_.host.handle(WorkerEvent{generation_, *rank_, *report});
    if (message.receipt() == 0) return;
    v1::WorkerOrder order;
    order.set_receipt(message.receipt());
    send(std::move(order));
  }

  void join(const v1::WorkerMessage& message) {
    generation_ = message.join().generation();
    const int rank = message.join().rank();
    if (!message.has_join() || !board_.host.admits(generation_, rank)) {
      end({grpc::ABORTED, fmt::format("it has no place for rank {} of generation {}", rank, generation_)});
      return;
    }
    rank_ = rank;
    board_.workers[rank] = this;
    board_.host.handle(WorkerEvent{generation_, rank, Joined{}});
  }

  // The coordinator need not hear of it: the agent reports a death, and silence is a fault anyway.
  void on_close() override {
    const auto entry = board_.workers.find(rank_.value_or(-1));
    if (entry != board_.workers.end() && entry->second == this) board_.workers.erase(entry);
  }

  Switchboard& board_;
  int generation_ = 0;
  std::optional<int> rank_;
};

class AgentStream final : public Stream<v1::AgentMessage, v1::AgentOrder> {
 public:
  explicit AgentStream(Switchboard& board) : Stream(board.host), board_(board) {}

 private:
  void on_message(const v1::AgentMessage& message) override {
    WorkerEvent event{.generation = message.generation(), .rank = message.rank()};
    if (!node_) {
      join(message);
      return;
    }
    if (message.has_spawned_pid()) {
      event.what = Spawned{message.spawned_pid()};
    } else if (message.has_suspended()) {
      event.what = Suspended{message.suspended()};
    } else if (message.has_exited()) {
      event.what = protocol::decode(message.exited());
    } else {
      return;
    }
    board_.host.handle(event);
  }

  void join(const v1::AgentMessage& message) {
    if (!message.has_join() || !board_.agents.emplace(message.join().node(), this).second) {
      end({grpc::ABORTED, "it has no place for this agent"});
      return;
    }
    node_ = message.join().node();
    board_.host.handle(AgentJoined{*node_});
  }

  void on_close() override {
    if (!node_) return;
    board_.agents.erase(*node_);
    board_.host.handle(AgentLost{*node_});
  }

  Switchboard& board_;
  std::optional<int> node_;
};

template <typename Api, typename Attendee>
class StreamService final : public Api::CallbackService {
 public:
  explicit StreamService(Switchboard& board) : board_(board) {}

  Attendee* Attend(Context* context) override {
    auto* stream = new Attendee(board_);
    stream->start(board_.authenticate(*context));
    return stream;
  }

 private:
  Switchboard& board_;
};

class JobService final : public v1::Job::CallbackService {
 public:
  explicit JobService(Switchboard& board) : board_(board) {}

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

 private:
  grpc::ServerUnaryReactor* serve(Context& context, const std::optional<Event>& event, v1::JobStatus& reply) {
    return board_.answer(context, [this, event, &reply](grpc::ServerUnaryReactor& call) {
      if (event) board_.host.handle(*event);
      reply = protocol::encode(board_.host.status());
      call.Finish(grpc::Status::OK);
    });
  }

  Switchboard& board_;
};

class StoreService final : public v1::Store::CallbackService {
 public:
  explicit StoreService(Switchboard& board) : board_(board) {}

  grpc::ServerUnaryReactor* Access(Context* context, const v1::StoreRequest* message,
                                   v1::StoreReply* out) override {
    return board_.answer(*context, [this, message, out](grpc::ServerUnaryReactor& call) {
      const StoreRequest request{.generation = message->generation(),
                                 .operation = static_cast<StoreRequest::Operation>(message->operation()),
                                 .key = message->key(),
                                 .value = message->value(),
                                 .amount = message->amount()};
      board_.host.store().access(request, [out, &call](const StoreReply& reply) {
        if (reply.value) out->set_value(*reply.value);
        call.Finish({code_of(reply.code), reply.problem});
      });
    });
  }

 private:
  static grpc::StatusCode code_of(StoreReply::Code code) {
    if (code == StoreReply::Code::kOk) return grpc::OK;
    if (code == StoreReply::Code::kWrongGeneration) return grpc::ABORTED;
    return code == StoreReply::Code::kOverLimit ? grpc::RESOURCE_EXHAUSTED : grpc::INVALID_ARGUMENT;
  }

  Switchboard& board_;
};

class GrpcServer final : public Server {
 public:
  GrpcServer(Host& host, const std::string& token)
      : board_{.host = host, .authorization = protocol::bearer(token)} {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(fmt::format("{}:0", kLoopback), grpc::InsecureServerCredentials(), &port_);
    // With it, two jobs could be given the same free port.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetMaxReceiveMessageSize(protocol::kMaxMessageBytes);
    builder.RegisterService(&job_).RegisterService(&workers_).RegisterService(&agents_).RegisterService(
        &store_);
    server_ = builder.BuildAndStart();
    if (!server_ || port_ == 0) throw Error("cannot listen on {}; is the loopback interface up?", kLoopback);
  }

  std::string address() const override { return fmt::format("{}:{}", kLoopback, port_); }

  void spawn(int node, const SpawnOrder& order) override {
    for (const auto& [rank, worker] : board_.workers) {
      if (worker->generation() < order.generation) worker->end({grpc::ABORTED, "the generation has ended"});
    }
    v1::AgentOrder message;
    v1::AgentOrder::Spawn& spawn = *message.mutable_spawn();
    spawn.set_generation(order.generation);
    spawn.mutable_ranks()->Add(order.ranks.begin(), order.ranks.end());
    spawn.set_threads(order.threads);
    spawn.set_log_folder(order.log_folder.string());
    board_.agents.at(node)->send(std::move(message));
  }

  void kill_workers() override {
    v1::AgentOrder message;
    message.mutable_kill();
    for (const auto& [node, agent] : board_.agents) agent->send(message);
  }

  void assign(const protocol::Assignment& assignment) override {
    v1::WorkerOrder message;
    *message.mutable_assignment() = protocol::encode(assignment);
    board_.workers.at(assignment.rank)->send(std::move(message));
  }

  void broadcast(const protocol::Requests& requests) override {
    v1::WorkerOrder message;
    message.mutable_requests()->set_saves(requests.saves);
    message.mutable_requests()->set_stop(requests.stop);
    for (const auto& [rank, worker] : board_.workers) worker->send(message);
  }

  void shut_down() override {
    board_.host.post([this] {
      for (const auto& [rank, worker] : board_.workers) worker->end(grpc::Status::OK);
      for (const auto& [node, agent] : board_.agents) agent->end(grpc::Status::OK);
    });
    server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  }

 private:
  Switchboard board_;
  JobService job_{board_};
  StreamService<v1::Workers, WorkerStream> workers_{board_};
  StreamService<v1::Agents, AgentStream> agents_{board_};
  StoreService store_{board_};
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

std::unique_ptr<Server> Server::listen(Host& host, const std::string& token) {
  return std::make_unique<GrpcServer>(host, token);
}

}  // namespace shardrun::launcher
