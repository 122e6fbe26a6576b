#include "library/automatic_saves.h"

#include <algorithm>
#include <array>
#include <utility>

#include <unistd.h>

#include "library/environment.h"
#include "worker/rank/stop_signals.h"

namespace shardrun::library {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* kIncompleteFolder = "without-client-state";
/// The steps for which a program that asks may leave a request unread.
constexpr int kStepsOfGrace = 16;
/// Long enough for `shardrun save` to see why it failed.
constexpr auto kRefusalShown = 3s;

/// The Python module says for itself whether its file has any of the program's state.
bool has_own_state(const Attachments& attachments) {
  return std::ranges::any_of(attachments, [](const auto& file) {
    return file.first != checkpoint::kConfigFile && file.first != "python_state.pt";
  });
}

/// Whether files can be made there, or in the nearest folder above it that exists.
bool is_writable(fs::path folder) {
  std::error_code ignored;
  while (!fs::exists(folder, ignored) && folder.has_relative_path()) folder = folder.parent_path();
  return ::access(folder.c_str(), W_OK) == 0;
}

void refuse_request(const std::string& reason) {
  ProgramSaves& saves = process().saves;
  saves.refusal = reason;
  saves.refused_until = std::chrono::steady_clock::now() + kRefusalShown;
  process().notify("nothing was saved, since " + reason);
}

}  // namespace

void AutomaticSaves::move_to(const fs::path& folder) {
  if (!folder.empty()) folder_ = fs::absolute(folder);
  report_obstacle();
}

void AutomaticSaves::declare_state(bool registered) {
  has_state_ = true;
  state_registered_ |= registered;
}

fs::path AutomaticSaves::write(const fs::path& folder, const SaveOptions& options, SaveKind kind) {
  const auto recoverable = recoverable_ && !has_state_ ? std::optional(number_) : std::nullopt;
  fs::path saved = library::save(model_, folder, options, kind, recoverable, global_batch);
  process().policy->note_save();
  return saved;
}

fs::path AutomaticSaves::save(const fs::path& folder, const SaveOptions& options) {
  has_state_ |= has_own_state(options.attachments);
  fs::path saved = write(folder, options, SaveKind::kOwn);
  move_to(options.automatic_folder.value_or(folder));
  return saved;
}

std::optional<LoadedCheckpoint> AutomaticSaves::load(const fs::path& path, const LoadOptions& options) {
  std::optional<LoadedCheckpoint> loaded = library::load(model_, path, options);
  if (!options.training_state) {
    note_write();
    return loaded;
  }
  has_state_ |= loaded && has_own_state(loaded->attachments);
  const fs::path folder = options.automatic_folder.value_or(path);
  if (checkpoint::is_checkpoint(folder)) return loaded;
  move_to(folder);
  // An earlier run has found out that the program has state of its own.
  std::error_code ignored;
  has_state_ |= !folder.empty() && fs::exists(folder / kIncompleteFolder, ignored);
  return loaded;
}

std::optional<fs::path> AutomaticSaves::recovery_point() {
  if (started_ || std::exchange(asked_for_steps_, true)) return std::nullopt;
  recoverable_ = true;
  const fs::path folder = fs::path(process().control.assignment().checkpoint).parent_path();
  if (folder.empty()) return std::nullopt;
  for (const checkpoint::Entry& entry : checkpoint::OutputFolder(folder).entries()) {
    checkpoint::Manifest manifest;
    try {
      manifest = checkpoint::read_manifest(entry.path);
    } catch (const Error&) {
      continue;
    }
    if (manifest.values[kRecoverable] != number_ || manifest.step <= model_.steps()) break;
    if (manifest.values.contains(kAutomatic)) move_to(folder);
    if (manifest.temporary) process().saves.temporary.push_back(entry);
    process().notify(
        fmt::format("continuing from {}, which this command saved; to start afresh, use another --log_dir",
                    entry.path.string()));
    return folder;
  }
  return std::nullopt;
}

void AutomaticSaves::note_backward() {
  const std::string& checkpoint = process().control.assignment().checkpoint;
  if (std::exchange(started_, true) || number_ > 1 || checkpoint.empty() || model_.steps() > 0) return;
  process().notify(
      fmt::format("training starts from the beginning, since the program has not loaded {}", checkpoint));
}

/// Why the engine cannot save by itself; empty if it can.
std::string AutomaticSaves::obstacle() const {
  if (process().training.size() > 1)
    return "several engines train, so the program must ask should_save() and save them itself";
  if (folder_.empty() && variable(protocol::kLogDirVariable).empty())
    return "the program has neither loaded nor saved a checkpoint, and there is no --log_dir";
  return "";
}

void AutomaticSaves::report_obstacle() const {
  Process& all = process();
  ProgramSaves& saves = all.saves;
  if (!all.leads() || all.reporter != model_.shards.get()) return;
  const bool refused = std::chrono::steady_clock::now() < saves.refused_until;
  const std::string reason = refused ? saves.refusal : saves.program_asks ? "" : obstacle();
  if (std::exchange(saves.reported_obstacle, reason) != reason) all.control.report_obstacle(reason);
}

void AutomaticSaves::agree(std::chrono::duration<double> step_time) {
  Process& all = process();
  ProgramSaves& saves = all.saves;
  all.training.insert(model_.shards.get());
  const bool was_wanted = all.policy->wanted().save() || all.policy->wanted().stop;
  const worker::Wanted& wanted = all.policy->agree(saves.seconds);
  if (!was_wanted) {
    saves.steps_unserved = 0;
    saves.program_knows = false;
  }
  saves.longest_step = std::max(saves.longest_step, step_time);
  if (wanted.stop) {
    worker::ignore_stop_signals(/*from_the_agent_too=*/saves.stopped);
  } else if (saves.program_asks || obstacle().empty()) {
    worker::defer_stop_signals(std::max<std::chrono::duration<double>>(3 * saves.longest_step, 30s));
  } else {
    worker::restore_stop_signals();
  }
  report_obstacle();
}

bool AutomaticSaves::serve(const std::function<SaveOptions()>& source) {
  Process& all = process();
  ProgramSaves& saves = all.saves;
  const worker::Wanted wanted = all.policy->wanted();
  if (saves.stopped || (!wanted.save() && !wanted.stop)) return false;

  // A program may do any of these on rank 0 alone.
  all.rounds->barrier(zero::Barrier::kSave);
  std::array<std::int64_t, 4> facts{saves.program_asks, saves.program_knows, has_state_, state_registered_};
  all.collectives->all_reduce(std::span(facts), comm::Reduction::kMax);
  const auto [asks, knows, has_state, registered] = facts;
  if (asks != 0 && knows == 0 && ++saves.steps_unserved <= kStepsOfGrace) return false;

  const bool complete = has_state == 0 || registered != 0;
  const bool awaited = wanted.requested || wanted.stop;
  if (const std::string reason = obstacle(); !reason.empty()) {
    if (awaited) refuse_request(reason);
  } else if (complete || awaited) {
    save_unasked(source(), complete);
  }
  all.policy->note_save();
  report_obstacle();
  if (!wanted.stop) return false;

  saves.stopped = true;
  worker::ignore_stop_signals(/*from_the_agent_too=*/true);
  // The coordinator passes the signal on once every rank has said this.
  all.control.finish(worker::Outcome::kStopped, {});
  return !all.control.has_coordinator() || !worker::program_handles(wanted.signal);
}

void AutomaticSaves::save_unasked(const SaveOptions& options, bool complete) {
  Process& all = process();
  const worker::Wanted wanted = all.policy->wanted();
  const bool awaited = wanted.requested || wanted.stop;
  const fs::path log_dir = variable(protocol::kLogDirVariable);
  const fs::path folder = log_dir.empty() || (!folder_.empty() && is_writable(folder_)) ? folder_ : log_dir;
  try {
    if (complete) {
      const fs::path saved = write(folder, options, awaited ? SaveKind::kRequested : SaveKind::kByTheClock);
      if (!awaited) all.saves.temporary.push_back({model_.steps(), saved, checkpoint::Owner::kShardrun});
      if (wanted.stop) all.notify("saved " + saved.string());
      return;
    }
    SaveOptions newest_only = options;
    newest_only.keep = 1;
    const fs::path saved = write(folder / kIncompleteFolder, newest_only, SaveKind::kRequested);
    all.notify(
        fmt::format("{} lacks the program's own state, so the program will continue from the last checkpoint "
                    "that it saved "
                    "itself. To lose no steps, have it call register_client_state() or ask should_save()",
                    saved.string()));
  } catch (const Error& error) {
    if (wanted.stop) throw;
    refuse_request(error.what());
  }
}

const worker::Wanted& AutomaticSaves::tell_program() const {
  Process& all = process();
  const worker::Wanted& wanted = all.policy->wanted();
  all.saves.program_asks = true;
  all.saves.program_knows |= wanted.save() || wanted.stop;
  report_obstacle();
  return wanted;
}

void conclude_saves(bool succeeded) {
  Process& all = process();
  all.writer->wait();
  if (!succeeded || !all.leads()) return;
  for (const checkpoint::Entry& entry : all.saves.temporary)
    checkpoint::OutputFolder(entry.path.parent_path()).remove_if_temporary(entry);
}

}  // namespace shardrun::library
