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

/// Tries checkpoints in turn. Rank 0 alone knows the candidates, so ranks cannot disagree about them.
class Search {
 public:
  Search(Group& group, const Progress& progress, const Notify& notify)
      : group_(group), progress_(progress), notify_(notify) {}

  /// Null only if there are no candidates.
  std::unique_ptr<const Reader> first_good(const std::vector<Entry>& candidates, std::string_view way_out) {
    std::vector<std::string> faults;
    for (std::size_t i = 0;; ++i) {
      const Entry* own = i < candidates.size() ? &candidates[i] : nullptr;
      const auto path = group_.first(own != nullptr ? std::optional(own->path.string()) : std::nullopt);
      if (!path) break;
      std::unique_ptr<const Reader> reader;
      std::optional<std::string> damage;
      group_.on_all([&] { damage = inspect(*path, own != nullptr ? own->step : kAnyStep, reader); });
      damage = group_.first(damage);
      if (!damage) {
        for (const std::string& fault : faults) notify_(fmt::format("{}; using {} instead", fault, *path));
        return reader;
      }
      faults.push_back(fmt::format("{} is damaged: {}", *path, *damage));
      if (own != nullptr) damaged_.push_back(*own);
    }
    if (faults.empty()) return nullptr;
    throw InputError("no checkpoint can be used. {}. {}", fmt::join(faults, "; "), way_out);
  }

  bool found_damaged(const Entry& entry) const {
    return std::ranges::any_of(damaged_, [&](const Entry& damaged) {
      return damaged.path == entry.path || same_folder(damaged.path, entry.path);
    });
  }

 private:
  /// Returns the damage in this rank's share, if there is any.
  std::optional<std::string> inspect(const fs::path& path, std::int64_t step,
                                     std::unique_ptr<const Reader>& reader) const {
    try {
      reader = std::make_unique<const Reader>(path);
      if (step != kAnyStep && reader->manifest().step != step)
        return fmt::format("it holds step {}", reader->manifest().step);
      reader->verify(group_.rank(), group_.world_size(), progress_);
      return std::nullopt;
    } catch (const NewerFormatError&) {
      throw;
    } catch (const Error& error) {
      return error.what();
    }
  }

  Group& group_;
  const Progress& progress_;
  const Notify& notify_;
  std::vector<Entry> damaged_;
};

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
  return Search(group, progress, notify).first_good(candidates, "Restore one from a copy");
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

  Search search(group, progress, notify);
  const char* other_way = options.restarted             ? "delete them to start again"
                          : options.resume_from.empty() ? "set overwrite_output_dir to start afresh"
                                                        : "give resume_from_checkpoint another";
  Start start{.checkpoint =
                  search.first_good(candidates, fmt::format("Restore one from a copy, or {}", other_way))};
  bool before_start = false;
  for (const Entry& entry : entries) {
    if (start.checkpoint && same_folder(entry.path, start.checkpoint->folder())) {
      before_start = true;
    } else if (overwrite && entry.owner != Owner::kUnknown) {
      start.overwritten.push_back(entry);
    } else if (!before_start) {
      (search.found_damaged(entry) ? start.damaged : start.superseded).push_back(entry);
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
