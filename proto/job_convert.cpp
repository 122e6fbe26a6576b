#include "proto/job_convert.h"

#include "proto/names.h"
#include "proto/position_convert.h"

namespace shardrun::protocol {
namespace {

Fault decode(const v1::Fault& in) {
  return {.kind = static_cast<FaultKind>(in.kind()),
          .rank = in.has_rank() ? std::optional(in.rank()) : std::nullopt,
          .host = in.host(),
          .position = protocol::decode(in.position()),
          .cause = in.cause(),
          .log_tail = in.log_tail(),
          .suspects = {in.suspects().begin(), in.suspects().end()},
          .consequences = {in.consequences().begin(), in.consequences().end()},
          .generation = in.generation()};
}

v1::JobStatus::Worker encode(const WorkerStatus& worker) {
  v1::JobStatus::Worker out;
  out.set_rank(worker.rank);
  out.set_host(worker.host);
  out.set_pid(worker.pid);
  *out.mutable_position() = protocol::encode(worker.position);
  out.set_alive(worker.alive);
  out.set_silent_seconds(worker.silent_seconds);
  out.set_memory_bytes(worker.memory_bytes);
  return out;
}

WorkerStatus decode(const v1::JobStatus::Worker& in) {
  return {.rank = in.rank(),
          .host = in.host(),
          .pid = in.pid(),
          .position = protocol::decode(in.position()),
          .alive = in.alive(),
          .silent_seconds = in.silent_seconds(),
          .memory_bytes = in.memory_bytes()};
}

}  // namespace

v1::Fault encode(const Fault& fault) {
  v1::Fault out;
  out.set_kind(static_cast<v1::Fault::Kind>(fault.kind));
  if (fault.rank) out.set_rank(*fault.rank);
  out.set_host(fault.host);
  *out.mutable_position() = protocol::encode(fault.position);
  out.set_cause(printable(fault.cause));
  out.set_log_tail(fault.log_tail);
  out.mutable_suspects()->Add(fault.suspects.begin(), fault.suspects.end());
  out.mutable_consequences()->Add(fault.consequences.begin(), fault.consequences.end());
  out.set_generation(fault.generation);
  return out;
}

v1::JobStatus encode(const JobStatus& status) {
  v1::JobStatus out;
  out.set_state(static_cast<v1::JobStatus::State>(status.state));
  out.set_step(status.step);
  out.set_total_steps(status.total_steps);
  out.set_restarts(status.restarts);
  out.set_skipped_steps(status.skipped_steps);
  if (status.loss) out.set_loss(*status.loss);
  if (status.checkpoint_step) out.set_checkpoint_step(*status.checkpoint_step);
  out.set_stopping(status.stopping);
  for (const WorkerStatus& worker : status.workers) *out.add_workers() = encode(worker);
  out.mutable_waiting_for()->Add(status.waiting_for.begin(), status.waiting_for.end());
  if (status.straggler) {
    out.mutable_straggler()->set_rank(status.straggler->rank);
    out.mutable_straggler()->set_slowdown(status.straggler->slowdown);
  }
  for (const Fault& fault : status.faults) *out.add_faults() = encode(fault);
  out.set_output_dir(status.output_dir);
  out.set_address(status.address);
  out.set_pid(status.pid);
  return out;
}

JobStatus decode(const v1::JobStatus& message) {
  JobStatus status{.state = static_cast<JobState>(message.state()),
                   .step = message.step(),
                   .total_steps = message.total_steps(),
                   .restarts = message.restarts(),
                   .skipped_steps = message.skipped_steps(),
                   .stopping = message.stopping(),
                   .waiting_for = {message.waiting_for().begin(), message.waiting_for().end()},
                   .output_dir = message.output_dir(),
                   .address = message.address(),
                   .pid = message.pid()};
  if (message.has_loss()) status.loss = message.loss();
  if (message.has_checkpoint_step()) status.checkpoint_step = message.checkpoint_step();
  if (message.has_straggler())
    status.straggler = {message.straggler().rank(), message.straggler().slowdown()};
  for (const auto& worker : message.workers()) status.workers.push_back(decode(worker));
  for (const auto& fault : message.faults()) status.faults.push_back(decode(fault));
  return status;
}

}  // namespace shardrun::protocol
