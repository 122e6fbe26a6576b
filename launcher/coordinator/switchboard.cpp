#include "launcher/coordinator/switchboard.h"

#include <map>

#include <shardrun/v1/agents.grpc.pb.h>
#include <shardrun/v1/control.grpc.pb.h>

#include "launcher/coordinator/stream.h"
#include "proto/agent_convert.h"
#include "proto/convert.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

using Context = grpc::CallbackServerContext;

class WorkerStream;
class AgentStream;

/// What the services share. The maps belong to the host's thread.
struct Lines {
  Host& host;
  /// By rank, and by node.
  std::map<int, WorkerStream*> workers;
  std::map<int, AgentStream*> agents;
};

class WorkerStream final : public Stream<v1::WorkerMessage, v1::WorkerOrder> {
 public:
  explicit WorkerStream(Lines& board) : Stream(board.host), board_(board) {}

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

  Lines& board_;
  int generation_ = 0;
  std::optional<int> rank_;
};

class AgentStream final : public Stream<v1::AgentMessage, v1::AgentOrder> {
 public:
  explicit AgentStream(Lines& board) : Stream(board.host), board_(board) {}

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

  Lines& board_;
  std::optional<int> node_;
};

template <typename Api, typename Attendee>
class StreamService final : public Api::CallbackService {
 public:
  explicit StreamService(Lines& board) : board_(board) {}

  Attendee* Attend(Context*) override {
    auto* stream = new Attendee(board_);
    stream->start(grpc::Status::OK);
    return stream;
  }

 private:
  Lines& board_;
};

class StoreService final : public v1::Store::CallbackService {
 public:
  explicit StoreService(Lines& board) : board_(board) {}

  grpc::ServerUnaryReactor* Access(Context* context, const v1::StoreRequest* message,
                                   v1::StoreReply* out) override {
    return answer(
        board_.host, *context, grpc::Status::OK, [this, message, out](grpc::ServerUnaryReactor& call) {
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

  Lines& board_;
};

class GrpcSwitchboard final : public Switchboard {
 public:
  explicit GrpcSwitchboard(Host& host) : board_{.host = host} {}

  std::vector<grpc::Service*> services() override { return {&workers_, &agents_, &store_}; }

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

  void close() override {
    for (const auto& [rank, worker] : board_.workers) worker->end(grpc::Status::OK);
    for (const auto& [node, agent] : board_.agents) agent->end(grpc::Status::OK);
  }

 private:
  Lines board_;
  StreamService<v1::Workers, WorkerStream> workers_{board_};
  StreamService<v1::Agents, AgentStream> agents_{board_};
  StoreService store_{board_};
};

}  // namespace

std::unique_ptr<Switchboard> Switchboard::create(Host& host) {
  return std::make_unique<GrpcSwitchboard>(host);
}

}  // namespace shardrun::launcher
