#include "runtime/checkpoint/start.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <string>
#include <utility>

#include <fmt/ranges.h>

namespace shardrun::checkpoint {
namespace {

namespace fs = std::filesystem;

/// A checkpoint that was named outright may be called anything.
constexpr std::int64_t kAnyStep = -1;

/// The checkpoints that `path` stands for, newest first.
std::vector<Entry> candidates_at(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) throw InputError("there is no folder {}", path.string());
  std::vector<Entry> entries = OutputFolder(path).entries();
  std::erase_if(entries, [](const Entry& entry) { return entry.owner == Owner::kTrainer; });
  if (!entries.empty()) return entries;
  const Owner owner = owner_of(path);
  if (owner == Owner::kShardrun || fs::exists(path / kManifestFile, ignored))
    return {{kAnyStep, path, owner}};
  throw InputError("{} is not a shardrun checkpoint and holds none; {}", path.string(),
                   owner == Owner::kTrainer
                       ? "it is a Hugging Face folder, whose weights a new job can take as model_name_or_path"
                       : "name a checkpoint-STEP folder, or the output_dir above it");
}

/// Opens the checkpoint as `reader`. Returns the damage in this rank's share, if there is any.
std::optional<std::string> inspect(const fs::path& path, std::int64_t step, const Group& group,
                                   const Progress& progress, std::unique_ptr<const Reader>& reader) {
  try {
    reader = std::make_unique<const Reader>(path);
    if (step != kAnyStep && reader->manifest().step != step)
      return fmt::format("it holds step {}", reader->manifest().step);
    reader->verify(group.rank(), group.world_size(), progress);
    return std::nullopt;
  } catch (const NewerFormatError&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

/// Tries checkpoints in turn, and returns the first good one with the damaged ones before it. It finds none
/// only if there are no candidates. Rank 0 alone knows those, so ranks cannot disagree about them.
Start first_good(const std::vector<Entry>& candidates, std::string_view way_out, Group& group,
                 const Progress& progress, const Notify& notify) {
  Start found;
  std::vector<std::string> faults;
  for (std::size_t i = 0;; ++i) {
    const Entry* own = i < candidates.size() ? &candidates[i] : nullptr;
    const auto path = group.first(own != nullptr ? std::optional(own->path.string()) : std::nullopt);
    if (!path) break;
    std::optional<std::string> damage;
    group.on_all([&] {
      damage = inspect(*path, own != nullptr ? own->step : kAnyStep, group, progress, found.checkpoint);
    });
    damage = group.first(damage);
    if (!damage) {
      for (const std::string& fault : faults) notify(fmt::format("{}; using {} instead", fault, *path));
      return found;
    }
    faults.push_back(fmt::format("{} is damaged: {}", *path, *damage));
    if (own != nullptr) found.damaged.push_back(*own);
  }
  if (faults.empty()) return found;
  throw InputError("no checkpoint can be used. {}. {}", fmt::join(faults, "; "), way_out);
}

void refuse_the_trainers(const std::vector<Entry>& entries) {
  std::vector<std::string> names;
  for (const Entry& entry : entries) {
    if (entry.owner == Owner::kTrainer) names.push_back(entry.path.filename());
  }
  if (names.empty()) return;
  throw InputError(
      "{} holds another trainer's checkpoints ({}), which shardrun cannot continue. Use another "
      "output_dir, with one of them as model_name_or_path to keep its weights, or set "
      "overwrite_output_dir to delete them",
      entries.front().path.parent_path().string(), fmt::join(names, ", "));
}

std::vector<Entry> candidates_for(const StartOptions& options, const std::vector<Entry>& entries) {
  // Once a job has saved, its own work comes first; pruning may even have removed what it began from.
  if (options.restarted && !entries.empty()) return entries;
  if (!options.resume_from.empty()) return candidates_at(options.resume_from);
  return options.overwrite ? std::vector<Entry>() : entries;
}

}  // namespace

std::unique_ptr<const Reader> open_newest(const fs::path& path, Group& group, const Progress& progress,
                                          const Notify& notify) {
  std::vector<Entry> candidates;
  group.on_rank_zero([&] { candidates = candidates_at(path); });
  return first_good(candidates, "Restore one from a copy", group, progress, notify).checkpoint;
}

Start find_start(const OutputFolder& folder, const StartOptions& options, Group& group,
                 const Progress& progress, const Notify& notify) {
  const bool overwrite = options.overwrite && !options.restarted;
  std::vector<Entry> entries;
  std::vector<Entry> candidates;
  group.on_rank_zero([&] {
    entries = folder.entries();
    if (!overwrite) refuse_the_trainers(entries);
    candidates = candidates_for(options, entries);
  });

  const char* other_way = options.restarted             ? "delete them to start again"
                          : options.resume_from.empty() ? "set overwrite_output_dir to start afresh"
                                                        : "give resume_from_checkpoint another";
  Start start = first_good(candidates, fmt::format("Restore one from a copy, or {}", other_way), group,
                           progress, notify);
  // Those of another folder are left as they are.
  const std::vector<Entry> damaged = std::exchange(start.damaged, {});
  bool before_start = false;
  for (const Entry& entry : entries) {
    if (start.checkpoint && same_folder(entry.path, start.checkpoint->folder())) {
      before_start = true;
    } else if (overwrite && entry.owner != Owner::kUnknown) {
      start.overwritten.push_back(entry);
    } else if (!before_start) {
      const auto is_entry = [&](const Entry& one) {
        return one.path == entry.path || same_folder(one.path, entry.path);
      };
      (std::ranges::any_of(damaged, is_entry) ? start.damaged : start.superseded).push_back(entry);
    }
  }
  return start;
}

void prepare_folder(const OutputFolder& folder, const Start& start, const Notify& notify) {
  try {
    folder.remove_partials();
  } catch (const Error& error) {
    // NFS keeps a file that a frozen process still has open.
    notify(fmt::format("an unfinished save stays on disk: {}", error.what()));
  }
  // Oldest first, so that being killed here leaves the newest.
  for (const Entry& entry : start.overwritten | std::views::reverse) folder.remove(entry);
  if (!start.overwritten.empty()) {
    notify(fmt::format("overwrite_output_dir: removed the old checkpoints in {}", folder.path().string()));
  }
  const auto set_aside = [&](const std::vector<Entry>& entries, std::string_view reason) {
    for (const Entry& entry : entries) {
      notify(fmt::format("{} is now {}; delete it when you no longer need it", entry.path.string(),
                         folder.set_aside(entry.path, reason).filename().string()));
    }
  };
  set_aside(start.damaged, "damaged");
  set_aside(start.superseded, "superseded");
}

}  // namespace shardrun::checkpoint
