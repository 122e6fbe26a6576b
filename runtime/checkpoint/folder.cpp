#include "runtime/checkpoint/folder.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <set>
#include <utility>

#include "runtime/base/checkpoint_folders.h"
#include "runtime/base/model_folder.h"
#include "runtime/checkpoint/reader.h"

namespace shardrun::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPartialPrefix = ".shardrun-partial-";

/// How the names of the files begin that the Trainer, alone or with DeepSpeed, FSDP or PEFT, saves.
constexpr std::array<std::string_view, 8> kTrainerFiles{
    "trainer_state.json", "training_args.bin", "optimizer.pt", "model.safetensors",
    "pytorch_model",      "adapter_model",     "global_step",  "rng_state"};

bool is_taken(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

enum class Standing { kDamaged, kTemporary, kLasting };

/// Cheap enough for every save, as it leaves out the checksums of the shards.
Standing standing_of(const fs::path& checkpoint) {
  try {
    const Reader reader(checkpoint);
    if (reader.manifest().temporary) return Standing::kTemporary;
    reader.check_sizes();
    return Standing::kLasting;
  } catch (const Error&) {
    return Standing::kDamaged;
  }
}

/// The names in a checkpoint that its save did not write.
std::vector<std::string> additions_to(const fs::path& checkpoint) {
  std::vector<std::string> listed;
  try {
    for (const FileRecord& file : read_manifest(checkpoint).files) listed.push_back(file.name);
  } catch (const Error&) {
    listed = model_files_in(checkpoint);
    std::erase_if(listed, is_weights_name);
  }
  std::set<std::string> own;
  for (const std::string& name : listed) own.insert(name.substr(0, name.find('/')));
  std::vector<std::string> names = names_in(checkpoint);
  std::erase_if(names, [&](const std::string& name) {
    // NFS renames a deleted file that is still open.
    return own.contains(name) || is_shard_name(name) || name == kManifestFile || name.starts_with(".nfs");
  });
  return names;
}

}  // namespace

Owner owner_of(const fs::path& checkpoint) {
  const std::vector<std::string> names = names_in(checkpoint);
  const auto has = [&](std::string_view prefix) {
    return std::ranges::any_of(names, [&](const std::string& name) { return name.starts_with(prefix); });
  };
  if (std::ranges::any_of(names, is_shard_name)) return Owner::kShardrun;
  if (std::ranges::any_of(kTrainerFiles, has)) return Owner::kTrainer;
  return Owner::kUnknown;
}

bool is_checkpoint(const fs::path& folder) {
  return is_taken(folder / kManifestFile) && owner_of(folder) == Owner::kShardrun;
}

bool same_folder(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
}

OutputFolder::OutputFolder(fs::path path, Disk disk) : path_(std::move(path)), disk_(std::move(disk)) {}

fs::path OutputFolder::checkpoint(std::int64_t step) const { return path_ / checkpoint_name(step); }

fs::path OutputFolder::partial(std::string_view what, std::string_view token) const {
  return path_ / fmt::format("{}{}-{}", kPartialPrefix, what, token);
}

std::vector<Entry> OutputFolder::entries() const {
  std::vector<Entry> entries;
  for (const auto& [step, path] : checkpoints_in(path_)) entries.push_back({step, path, owner_of(path)});
  std::ranges::reverse(entries);
  return entries;
}

void OutputFolder::publish(const fs::path& partial, std::int64_t step) const {
  disk_.sync_names(partial);
  const fs::path old = is_taken(checkpoint(step)) ? set_aside(checkpoint(step), "superseded") : fs::path();
  disk_.rename(partial, checkpoint(step));
  if (!old.empty()) remove_if_temporary({step, old, owner_of(old)});
}

void OutputFolder::remove_if_temporary(const Entry& entry) const {
  if (is_checkpoint(entry.path) && standing_of(entry.path) == Standing::kTemporary) remove(entry);
}

void OutputFolder::prune(std::int64_t step, std::int64_t keep, std::int64_t pruned_step,
                         std::optional<std::int64_t> best) const {
  std::int64_t kept = 0;
  for (const Entry& entry : entries()) {
    if (keep == 0 && entry.step < pruned_step) break;
    if (entry.step > step || entry.owner != Owner::kShardrun) continue;
    const Standing standing = standing_of(entry.path);
    const std::int64_t room = best && *best < entry.step ? std::max<std::int64_t>(keep - 1, 1) : keep;
    const bool is_best = entry.step == best;
    const bool outlived = standing == Standing::kTemporary && entry.step < step;
    if (!is_best && (outlived || (keep > 0 && kept >= room))) {
      remove(entry);
    } else if (is_best || standing == Standing::kLasting) {
      ++kept;
    }
  }
}

void OutputFolder::remove(const Entry& entry) const {
  if (entry.owner == Owner::kShardrun && !fs::is_symlink(entry.path)) {
    const fs::path kept = free_name("kept-from-" + entry.path.filename().string());
    for (const std::string& name : additions_to(entry.path)) {
      disk_.create_folder(kept);
      disk_.rename(entry.path / name, kept / name);
    }
  }
  const fs::path doomed = partial("removed", std::to_string(entry.step));
  if (is_taken(doomed)) disk_.remove(doomed);
  disk_.rename(entry.path, doomed);
  disk_.remove(doomed);
}

void OutputFolder::drop_moments(std::int64_t step) const {
  for (const Entry& entry : entries()) {
    std::vector<std::string> names = names_in(entry.path);
    std::erase_if(names, std::not_fn(is_moments_name));
    if (entry.step >= step || names.empty() || fs::is_symlink(entry.path)) continue;
    Manifest manifest = read_manifest(entry.path);
    std::erase_if(manifest.files, [](const FileRecord& file) { return is_moments_name(file.name); });
    for (TensorRecord& tensor : manifest.tensors) tensor.slots = {kMasterSlot};
    manifest.moments_dropped = true;
    const fs::path staged = partial("manifest", std::to_string(entry.step));
    disk_.remove(staged);
    disk_.write_file(staged, to_text(manifest));
    disk_.rename(staged, entry.path / kManifestFile);
    for (const std::string& name : names) disk_.remove(entry.path / name);
  }
}

fs::path OutputFolder::free_name(const std::string& name) const {
  fs::path path = path_ / name;
  for (int copy = 2; is_taken(path); ++copy) path = path_ / fmt::format("{}.{}", name, copy);
  return path;
}

fs::path OutputFolder::set_aside(const fs::path& checkpoint, std::string_view reason) const {
  fs::path aside = free_name(fmt::format("{}-{}", reason, checkpoint.filename().string()));
  disk_.rename(checkpoint, aside);
  return aside;
}

void OutputFolder::remove_partials(std::string_view what) const {
  const std::string prefix = fmt::format("{}{}", kPartialPrefix, what);
  for (const std::string& name : names_in(path_)) {
    if (name.starts_with(prefix)) disk_.remove(path_ / name);
  }
}

}  // namespace shardrun::checkpoint
