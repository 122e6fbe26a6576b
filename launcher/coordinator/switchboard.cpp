#include "launcher/coordinator/switchboard.h"

#include <chrono>

#include <fmt/format.h>
#include <shardrun/v1/control.grpc.pb.h>

#include "launcher/coordinator/stream.h"
#include "launcher/output/console_queue.h"
#include "proto/convert.h"
#include "proto/names.h"

namespace shardrun::launcher {
namespace {

using Context = grpc::CallbackServerContext;

Seconds real_time() { return std::chrono::steady_clock::now().time_since_epoch(); }

v1::AgentOrder dismissal(ExitCode code, const std::string& reason) {
  v1::AgentOrder order;
  order.mutable_dismissal()->set_exit_code(static_cast<int>(code));
  order.mutable_dismissal()->set_reason(protocol::printable(reason));
  return order;
}

protocol::Place place_of(const StartGeneration& start, int rank) {
  const Slot& slot = start.slots[rank];
  return {.rank = rank,
          .world_size = static_cast<int>(start.slots.size()),
          .local_rank = slot.local_rank,
          .local_world_size = slot.local_world_size,
          .group_rank = slot.group_rank,
          .group_world_size = start.slots.back().group_rank + 1,
          .gpu = slot.gpu,
          .threads = slot.threads,
          .generation = start.generation,
          .restarts = start.restarts,
          .max_restarts = start.max_restarts,
          .master_addr = start.slots.front().address,
          .master_port = start.master_port,
          .address = slot.address};
}

class StoreService final : public v1::Store::CallbackService {
 public:
  explicit StoreService(ServedJob& job) : job_(job) {}

  grpc::ServerUnaryReactor* Access(Context* context, const v1::StoreRequest* message,
                                   v1::StoreReply* out) override {
    grpc::ServerUnaryReactor* call = context->DefaultReactor();
    job_.post([this, message, out, call] {
      job_.store().access(protocol::decode<StoreRequest>(*message), [out, call](const StoreReply& reply) {
        if (reply.value) out->set_value(*reply.value);
        call->Finish({code_of(reply.code), reply.problem});
      });
    });
    return call;
  }

 private:
  static grpc::StatusCode code_of(StoreReply::Code code) {
    if (code == StoreReply::Code::kOk) return grpc::OK;
    if (code == StoreReply::Code::kWrongGeneration) return grpc::ABORTED;
    return code == StoreReply::Code::kOverLimit ? grpc::RESOURCE_EXHAUSTED : grpc::INVALID_ARGUMENT;
  }

  ServedJob& job_;
};

}  // namespace

class Switchboard::WorkerStream final : public Stream<v1::WorkerMessage, v1::WorkerOrder> {
 public:
  explicit WorkerStream(Switchboard& board) : Stream(board.job_), board_(board) {}

  int generation() const { return generation_; }

 private:
  void on_message(const v1::WorkerMessage& message) override {
    if (!rank_) {
      join(message);
      return;
    }
    if (message.has_report())
      board_.job_.handle(
          WorkerEvent{generation_, *rank_, protocol::decode<protocol::Report>(message.report())});
    // A worker that waits for a receipt is about to publish something.
    if (message.receipt() == 0 || !board_.job_.workers_may_write()) return;
    v1::WorkerOrder order;
    order.set_receipt(message.receipt());
    send(std::move(order));
  }

  void join(const v1::WorkerMessage& message) {
    generation_ = message.join().generation();
    const int rank = message.join().rank();
    if (!message.has_join() || !board_.job_.admits(generation_, rank)) {
      end({grpc::ABORTED, fmt::format("it has no place for rank {} of generation {}", rank, generation_)});
      return;
    }
    rank_ = rank;
    board_.workers_[rank] = this;
    board_.job_.handle(WorkerEvent{generation_, rank, Joined{}});
  }

  void on_close() override {
    const auto entry = board_.workers_.find(rank_.value_or(-1));
    if (entry == board_.workers_.end() || entry->second != this) return;
    board_.workers_.erase(entry);
    board_.job_.handle(WorkerEvent{generation_, *rank_, Left{}});
  }

  Switchboard& board_;
  int generation_ = 0;
  std::optional<int> rank_;
};

class Switchboard::AgentStream final : public Stream<v1::AgentMessage, v1::AgentOrder> {
 public:
  explicit AgentStream(Switchboard& board) : Stream(board.job_), board_(board) {}

  void welcome() {
    welcomed_ = true;
    if (remote_) board_.leases_.grant(*agent_, real_time());
    v1::AgentOrder order;
    order.mutable_welcome()->set_agent(*agent_);
    order.mutable_welcome()->set_token(board_.options_.token);
    order.mutable_welcome()->set_lease_seconds(board_.options_.lease.count());
    send(std::move(order));
  }

  void dismiss(const v1::AgentOrder& dismissal) {
    send(dismissal);
    end(grpc::Status::OK);
  }

 private:
  void on_message(const v1::AgentMessage& message) override {
    if (!agent_) {
      join(message);
    } else if (message.has_output()) {
      const auto& output = message.output();
      board_.options_.on_output({message.rank(), output.log(), output.out(), output.err()});
      const bool echoed = !output.out().empty() || !output.err().empty();
      if (echoed && !board_.hurried_ && console_is_behind()) pause();
    } else if (const std::optional<Event> event = event_in(message)) {
      board_.job_.handle(*event);
    }
  }

  std::optional<Event> event_in(const v1::AgentMessage& message) const {
    switch (message.content_case()) {
      case v1::AgentMessage::kSpawnedPid:
        return WorkerEvent{message.generation(), message.rank(), Spawned{message.spawned_pid()}};
      case v1::AgentMessage::kSuspended:
        return WorkerEvent{message.generation(), message.rank(), Suspended{message.suspended()}};
      case v1::AgentMessage::kExited:
        return WorkerEvent{message.generation(), message.rank(),
                           protocol::decode<protocol::Exit>(message.exited())};
      case v1::AgentMessage::kChecked:
        return AgentChecked{*agent_, message.checked().round(),
                            protocol::decode<protocol::Checked>(message.checked()).findings};
      case v1::AgentMessage::kSparePort:
        return SparePort{*agent_, message.spare_port()};
      case v1::AgentMessage::kSignal:
        return AgentSignalled{*agent_, message.signal()};
      default:
        return std::nullopt;
    }
  }

  void join(const v1::AgentMessage& message) {
    if (!message.has_join()) {
      end({grpc::INVALID_ARGUMENT, "an agent's first message is its join"});
    } else if (board_.farewell_) {
      dismiss(*board_.farewell_);
    } else {
      agent_ = board_.agents_seen_++;
      remote_ = message.join().remote();
      board_.agents_[*agent_] = this;
      board_.job_.handle(AgentJoined{*agent_, protocol::decode<protocol::Application>(message.join())});
    }
  }

  void on_close() override {
    if (!agent_) return;
    board_.agents_.erase(*agent_);
    board_.leases_.revoke(*agent_);
    board_.job_.handle(AgentLost{*agent_});
    if (welcomed_ && !remote_) board_.job_.handle(LeaseEnded{*agent_});
  }

  Switchboard& board_;
  std::optional<int> agent_;
  bool remote_ = false;
  bool welcomed_ = false;
};

class Switchboard::WorkersService final : public v1::Workers::CallbackService {
 public:
  explicit WorkersService(Switchboard& board) : board_(board) {}

  WorkerStream* Attend(Context*) override { return new WorkerStream(board_); }

 private:
  Switchboard& board_;
};

class Switchboard::AgentsService final : public v1::Agents::CallbackService {
 public:
  explicit AgentsService(Switchboard& board) : board_(board) {}

  AgentStream* Attend(Context*) override { return new AgentStream(board_); }

  grpc::ServerUnaryReactor* Renew(Context* context, const v1::RenewRequest* request,
                                  v1::RenewReply*) override {
    grpc::ServerUnaryReactor* call = context->DefaultReactor();
    const bool renewed = board_.leases_.renew(request->agent(), real_time());
    call->Finish(renewed ? grpc::Status::OK
                         : grpc::Status(grpc::FAILED_PRECONDITION, "the agent has no lease"));
    return call;
  }

 private:
  Switchboard& board_;
};

Switchboard::Switchboard(ServedJob& job, Options options)
    : job_(job),
      options_(std::move(options)),
      workers_service_(std::make_unique<WorkersService>(*this)),
      agents_service_(std::make_unique<AgentsService>(*this)),
      store_service_(std::make_unique<StoreService>(job)) {}

void Switchboard::send(const Welcome& welcome) {
  if (AgentStream* stream = find(welcome.agent)) stream->welcome();
}

void Switchboard::send(const Dismiss& dismiss) {
  leases_.revoke(dismiss.agent);
  const char* label = dismiss.code == ExitCode::kStopped ? "" : "error: ";
  v1::AgentOrder order = dismissal(
      dismiss.code, dismiss.wrong_job ? dismiss.reason : fmt::format("{}{}\n", label, dismiss.reason));
  order.mutable_dismissal()->set_wrong_job(dismiss.wrong_job);
  if (AgentStream* stream = find(dismiss.agent)) stream->dismiss(order);
}

void Switchboard::send(const CheckNode& check) {
  v1::AgentOrder order;
  const protocol::Sights sights = check.is_new ? options_.sights : protocol::Sights();
  protocol::encode(protocol::Check{check.round, check.peers, sights}, *order.mutable_check());
  if (AgentStream* stream = find(check.agent)) stream->send(std::move(order));
}

void Switchboard::send(const StartGeneration& start) {
  for (const auto& [rank, worker] : workers_) {
    if (worker->generation() < start.generation) worker->end({grpc::ABORTED, "the generation has ended"});
  }
  hurried_ = false;
  std::map<int, v1::AgentOrder> orders;
  for (int rank = 0; rank < std::ssize(start.slots); ++rank) {
    v1::AgentOrder::Spawn& spawn = *orders[start.slots[rank].agent].mutable_spawn();
    spawn.set_log_folder(options_.log_folder.string());
    protocol::encode(place_of(start, rank), *spawn.add_places());
  }
  for (auto& [agent, order] : orders) {
    if (AgentStream* stream = find(agent)) stream->send(std::move(order));
  }
}

void Switchboard::send(const KillWorkers& kill) {
  v1::AgentOrder order;
  order.mutable_kill()->set_signal(kill.signal);
  hurried_ = true;
  for (const auto& [agent, stream] : agents_) stream->send(order);
}

void Switchboard::send(const protocol::Assignment& assignment) {
  v1::WorkerOrder order;
  protocol::encode(assignment, *order.mutable_assignment());
  workers_.at(assignment.rank)->send(std::move(order));
}

void Switchboard::send(const protocol::Requests& requests) {
  v1::WorkerOrder order;
  protocol::encode(requests, *order.mutable_requests());
  for (const auto& [rank, worker] : workers_) worker->send(order);
}

void Switchboard::tick() {
  if (hurried_ || !console_is_behind()) {
    for (const auto& [agent, stream] : agents_) stream->resume();
  }
  for (const int agent : leases_.expire(real_time())) job_.handle(LeaseEnded{agent});
}

void Switchboard::close(ExitCode code, const std::string& last_words) {
  farewell_ = dismissal(code, last_words);
  for (const auto& [rank, worker] : workers_) worker->end(grpc::Status::OK);
  for (const auto& [agent, stream] : agents_) stream->dismiss(*farewell_);
}

Switchboard::AgentStream* Switchboard::find(int agent) {
  const auto entry = agents_.find(agent);
  return entry == agents_.end() ? nullptr : entry->second;
}

}  // namespace shardrun::launcher
