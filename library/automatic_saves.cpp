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

/// The Python module says for itself whether its files have any of the program's state.
bool has_own_state(const Attachments& attachments) {
  return !attachments.contains("python_state.pt") &&
         attachments.size() > attachments.count(checkpoint::kConfigFile);
}

/// Whether files can be made there, or in the nearest folder above it that exists.
bool is_writable(fs::path folder) {
  std::error_code ignored;
  while (!fs::exists(folder, ignored) && folder.has_relative_path()) folder = folder.parent_path();
  return ::access(folder.c_str(), W_OK) == 0;
}

/// Unset if it is damaged.
std::optional<checkpoint::Manifest> manifest_at(const fs::path& checkpoint) {
  try {
    return checkpoint::read_manifest(checkpoint);
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool is_automatic(const checkpoint::Entry& entry) {
  const auto manifest = manifest_at(entry.path);
  return manifest && manifest->values.contains(kAutomatic);
}

/// Newest first; none unless the path is a folder.
std::vector<checkpoint::Entry> checkpoints_in(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) ? checkpoint::OutputFolder(path).entries()
                                         : std::vector<checkpoint::Entry>();
}

/// Calls the program's code, which may use the rounds. If it throws on any rank, this throws on all.
SaveOptions collect(const std::function<SaveOptions()>& source) {
  SaveOptions options;
  std::exception_ptr failure;
  try {
    options = source();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  process().rounds->barrier(zero::Barrier::kSave);
  process().writer->group().on_all([&] {
    if (failure) std::rethrow_exception(failure);
  });
  return options;
}

bool wants_anything(const worker::Wanted& wanted) { return wanted.save() || wanted.stop; }

/// A stop needs a checkpoint of its own step, even if the program has saved since it was requested.
bool is_awaited(const worker::Wanted& wanted) { return wanted.requested || wanted.stop; }

void refuse_request(const std::string& reason) {
  ProgramSaves& saves = process().saves;
  saves.refusal = reason;
  saves.refused_until = std::chrono::steady_clock::now() + kRefusalShown;
  process().notify("there is no checkpoint of this step to continue from, since " + reason);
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
  if (!model_.shards->saves_delegated) process().policy->note_save();
  return saved;
}

fs::path AutomaticSaves::save(const fs::path& folder, const SaveOptions& options) {
  has_state_ |= has_own_state(options.attachments);
  fs::path saved = write(folder, options, SaveKind::kOwn);
  // A folder that the program both loads from and saves to is where it will continue from.
  const fs::path home = options.automatic_folder.value_or(folder);
  if (!saves_where_it_loads_) move_to(home);
  saves_where_it_loads_ |= checkpoint::same_folder(home, loaded_folder_);
  return saved;
}

std::optional<LoadedCheckpoint> AutomaticSaves::load(const fs::path& path, const LoadOptions& options) {
  // A save by the clock may still be publishing or pruning, and all ranks must see the same checkpoints.
  process().writer->wait();
  process().rounds->barrier(zero::Barrier::kLoad);
  // A load after training has begun is of what the program saved, such as its best model.
  const std::vector<checkpoint::Entry> there = checkpoints_in(path);
  const auto own = process().saves.has_trained ? std::ranges::find_if_not(there, is_automatic) : there.end();
  const bool passes_over = own != there.end() && own != there.begin();
  std::optional<LoadedCheckpoint> loaded = library::load(model_, passes_over ? own->path : path, options);
  if (!options.training_state) {
    note_write();
    return loaded;
  }
  has_state_ |= loaded && has_own_state(loaded->attachments);
  const fs::path folder = options.automatic_folder.value_or(path);
  if (checkpoint::is_checkpoint(folder)) return loaded;
  move_to(folder);
  loaded_folder_ = folder_;
  saves_where_it_loads_ = false;
  const std::vector<checkpoint::Entry> beside = checkpoints_in(folder);
  if (!process().saves.has_trained && !beside.empty() && is_automatic(beside.front()) &&
      beside.front().step >= model_.steps()) {
    process().notify(
        fmt::format("the program {} {}, which shardrun saved for it",
                    beside.front().step == model_.steps() ? "continues from" : "has not loaded the later",
                    beside.front().path.string()));
  }
  // An earlier run has found out that the program has state of its own.
  std::error_code ignored;
  has_state_ |= !folder.empty() && fs::exists(folder / kIncompleteFolder, ignored);
  return loaded;
}

std::optional<fs::path> AutomaticSaves::recovery_point(bool before_first_batch) {
  knows_position_ = true;
  if (!before_first_batch || started_ || std::exchange(asked_for_steps_, true)) return std::nullopt;
  recoverable_ = true;
  fs::path folder = fs::path(process().control.assignment().checkpoint).parent_path();
  if (folder.empty()) return std::nullopt;
  for (const checkpoint::Entry& entry : checkpoints_in(folder)) {
    std::optional<checkpoint::Manifest> manifest = manifest_at(entry.path);
    if (!manifest) continue;
    if (manifest->values[kRecoverable] != number_ || manifest->step <= model_.steps()) break;
    if (manifest->values.contains(kAutomatic)) move_to(folder);
    if (manifest->temporary) process().saves.temporary.push_back(entry);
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
  saves.has_trained = true;
  const bool was_wanted = wants_anything(all.policy->wanted());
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
  if (saves.stopped || model_.shards->saves_delegated || !wants_anything(wanted)) return false;

  // A program may do any of these on rank 0 alone.
  all.rounds->barrier(zero::Barrier::kSave);
  std::array<std::int64_t, 5> facts{saves.program_asks, saves.program_knows, has_state_, state_registered_,
                                    knows_position_};
  all.collectives->all_reduce(std::span(facts), comm::Reduction::kMax);
  const auto [asks, knows, has_state, registered, knows_position] = facts;
  if (asks != 0 && knows == 0 && ++saves.steps_unserved <= kStepsOfGrace) return false;

  const bool complete = has_state == 0 || registered != 0;
  const bool awaited = is_awaited(wanted);
  if (const std::string reason = obstacle(); !reason.empty()) {
    if (awaited) refuse_request(reason);
  } else if (awaited || registered != 0 || (complete && knows_position != 0)) {
    save_unasked(source, complete);
  }
  all.policy->note_save();
  report_obstacle();
  if (!wanted.stop) return false;

  note_stop_served();
  return !all.control.has_coordinator() || !worker::program_handles(wanted.signal);
}

void AutomaticSaves::save_unasked(const std::function<SaveOptions()>& source, bool complete) {
  Process& all = process();
  const worker::Wanted wanted = all.policy->wanted();
  const bool awaited = is_awaited(wanted);
  const fs::path log_dir = variable(protocol::kLogDirVariable);
  const fs::path folder = log_dir.empty() || (!folder_.empty() && is_writable(folder_)) ? folder_ : log_dir;
  try {
    SaveOptions options = collect(source);
    if (complete) {
      const fs::path saved = write(folder, options, awaited ? SaveKind::kRequested : SaveKind::kByTheClock);
      if (!awaited) all.saves.temporary.push_back({model_.steps(), saved, checkpoint::Owner::kShardrun});
      if (wanted.stop) all.notify("saved " + saved.string());
      return;
    }
    options.keep = 1;
    const fs::path saved = write(folder / kIncompleteFolder, options, SaveKind::kIncomplete);
    refuse_request(fmt::format(
        "the program has state of its own, and will continue from the last checkpoint that it saved itself. "
        "Its weights are in {}. To lose no steps, have it call register_client_state() or ask should_save()",
        saved.string()));
  } catch (const std::exception& error) {
    if (wanted.stop) throw;
    refuse_request(error.what());
  }
}

const worker::Wanted& AutomaticSaves::tell_program() const {
  Process& all = process();
  const worker::Wanted& wanted = all.policy->wanted();
  all.saves.program_asks = true;
  all.saves.program_knows |= wants_anything(wanted);
  report_obstacle();
  return wanted;
}

void note_stop_served() {
  Process& all = process();
  all.saves.stopped = true;
  worker::ignore_stop_signals(/*from_the_agent_too=*/true);
  // The coordinator passes the signal on once every rank has said this.
  all.control.finish(worker::Outcome::kStopped, {});
}

void conclude_saves(bool succeeded) {
  Process& all = process();
  all.writer->wait();
  if (!succeeded || !all.leads()) return;
  for (const checkpoint::Entry& entry : all.saves.temporary)
    checkpoint::OutputFolder(entry.path.parent_path()).remove_if_temporary(entry);
  std::error_code ignored;
  for (const fs::path& path : all.saves.until_success) fs::remove_all(path, ignored);
}

}  // namespace shardrun::library
