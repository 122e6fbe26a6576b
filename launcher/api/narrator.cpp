#include "launcher/api/narrator.h"

#include "proto/convert.h"
#include "proto/names.h"

namespace shardrun::launcher {

using v1::JobEvent;

void Narrator::observe(const Action& action) {
  if (const auto* metrics = std::get_if<protocol::StepMetrics>(&action)) {
    tell([&](JobEvent& event) {
      protocol::encode(*metrics, *event.mutable_step());
      event.mutable_step()->set_tokens_per_second(metrics->tokens_per_second());
    });
  } else if (const auto* evaluation = std::get_if<protocol::Evaluation>(&action)) {
    tell_state(status_());
    tell([&](JobEvent& event) { protocol::encode(*evaluation, *event.mutable_evaluation()); });
  } else if (const auto* began = std::get_if<protocol::TrainingBegan>(&action)) {
    tell_state(status_());
    tell([&](JobEvent& event) {
      event.mutable_training_began()->set_finished_steps(began->finished_steps);
      event.mutable_training_began()->set_total_steps(began->total_steps);
    });
  } else if (const auto* saved = std::get_if<protocol::CheckpointSaved>(&action)) {
    tell([&](JobEvent& event) { event.set_checkpoint_step(saved->step); });
  } else if (const auto* say = std::get_if<Say>(&action)) {
    tell([&](JobEvent& event) { event.set_note(protocol::printable(say->line)); });
  } else if (const auto* start = std::get_if<StartGeneration>(&action)) {
    const protocol::JobStatus status = status_();
    tell_faults(status);
    generation_ = start->generation;
    tell_state(status);
  } else if (std::holds_alternative<KillWorkers>(action)) {
    tell_state(status_());
  }
}

void Narrator::end() {
  const protocol::JobStatus status = status_();
  tell_faults(status);
  tell([&](JobEvent& event) { protocol::encode(status, *event.mutable_ended()); });
}

void Narrator::tell_faults(const protocol::JobStatus& status) {
  for (; faults_told_ < status.faults.size(); ++faults_told_)
    tell([&](JobEvent& event) { protocol::encode(status.faults[faults_told_], *event.mutable_fault()); });
}

void Narrator::tell_state(const protocol::JobStatus& status) {
  // The end has an event of its own, after the last note.
  if (protocol::has_ended(status.state) || std::exchange(state_told_, status.state) == status.state) return;
  tell([&](JobEvent& event) { event.set_state(static_cast<v1::JobStatus::State>(status.state)); });
}

void Narrator::tell(const std::function<void(JobEvent&)>& fill) {
  JobEvent event;
  event.set_generation(generation_);
  fill(event);
  journal_.append(std::move(event));
}

}  // namespace shardrun::launcher
