#include "runtime/checkpoint/saver.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "runtime/checkpoint/checksum.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/checkpoint/safetensors.h"

namespace shardrun::checkpoint {
namespace {

constexpr const char* kOutcome = "outcome";
constexpr std::string_view kPublished = "published";
/// Begins a report or an outcome that is a message, not a result.
constexpr char kFailed = '!';

void check_not_stopped(const std::stop_token& stop) {
  if (stop.stop_requested()) throw PeerError("the save was abandoned");
}

/// KeyValueStore::get cannot be interrupted, and the destructor must not wait for a peer.
std::string await(KeyValueStore& store, const std::string& key, const std::stop_token& stop) {
  return store.poll(key, [&] { check_not_stopped(stop); });
}

SafetensorsLayout shard_layout(const std::vector<StateRange>& ranges) {
  std::vector<ParameterShape> tensors;
  tensors.reserve(ranges.size());
  for (const StateRange& range : ranges) tensors.push_back({tensor_name(range), {range.numel}});
  return {tensors, FloatType::kF32};
}

bool is_master(const StateRange& range) { return range.slot == kMasterSlot; }

void remove_if_possible(const std::filesystem::path& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

}  // namespace

Saver::Saver(OutputFolder folder, const Group& group, SaverOptions options)
    : folder_(std::move(folder)), group_(group), options_(std::move(options)) {}

void Saver::save(Manifest manifest, std::vector<StateRange> owned, StateReader live,
                 std::optional<std::int64_t> best) {
  wait();
  std::erase_if(owned, [](const StateRange& range) { return range.numel == 0; });
  if (options_.drops_old_moments) std::ranges::stable_partition(owned, is_master);
  number_ = group_.next_save();
  confirmed_ = options_.needs_confirmation ? std::nullopt : std::optional(true);
  manifest_ = std::move(manifest);
  best_ = best;
  partial_ = folder_.partial(fmt::format("step-{}", manifest_.step), group_.token());
  snapshot_ = std::make_unique<Snapshot>(std::move(owned), std::move(live), options_.block_numel);
  training_waits_ = false;
  writer_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

std::int64_t Saver::release() {
  if (!writer_.joinable()) return 0;
  training_waits_ = true;
  const std::int64_t copied = snapshot_->release(options_.spare_bytes);
  training_waits_ = false;
  throw_own_failure();
  return copied;
}

void Saver::confirm() { decide(true); }

void Saver::decide(bool confirmed) {
  const std::lock_guard lock(mutex_);
  if (!confirmed_) confirmed_ = confirmed;
  decided_.notify_all();
}

bool Saver::await_confirmation(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  decided_.wait(lock, stop, [this] { return confirmed_.has_value(); });
  return confirmed_.value_or(false);
}

void Saver::wait() {
  if (!writer_.joinable()) return;
  decide(false);
  training_waits_ = true;
  writer_.join();
  throw_own_failure();
  const std::string outcome = group_.store().get(key(number_, kOutcome));
  if (outcome != kPublished) throw PeerError("{}", outcome.substr(1));
}

void Saver::run(const std::stop_token& stop) {
  std::string report;
  try {
    report = to_text(write_shards(stop));
  } catch (const std::exception& error) {
    // On a full disk, this makes room for the report of the failure.
    remove_if_possible(partial_ / shard_name(group_.rank(), group_.world_size()));
    remove_if_possible(partial_ / moments_name(group_.rank(), group_.world_size()));
    report = record_failure(error);
  }
  snapshot_->close();
  if (stop.stop_requested()) return;

  KeyValueStore& store = group_.store();
  try {
    store.set(key(number_, std::to_string(group_.rank())), report);
    if (group_.rank() != 0) return;
    std::optional<std::string> failure = collect_shards(stop);
    try {
      if (!failure) complete_and_publish();
    } catch (const std::exception& error) {
      failure = record_failure(error);
    }
    if (failure) remove_if_possible(partial_);
    // Every rank has begun this save, so has read the outcome of the one before.
    store.erase(key(number_ - 1, kOutcome));
    store.set(key(number_, kOutcome), failure.value_or(std::string(kPublished)));
    if (!failure && await_confirmation(stop)) prune();
  } catch (const std::exception& error) {
    record_failure(error);
  }
}

std::vector<FileRecord> Saver::write_shards(const std::stop_token& stop) {
  const std::vector<StateRange>& ranges = snapshot_->ranges();
  const auto split =
      options_.drops_old_moments ? std::ranges::partition_point(ranges, is_master) : ranges.end();
  std::vector<FileRecord> shards{
      {.name = shard_name(group_.rank(), group_.world_size()), .ranges = {ranges.begin(), split}}};
  if (split != ranges.end()) {
    shards.push_back(
        {.name = moments_name(group_.rank(), group_.world_size()), .ranges = {split, ranges.end()}});
  }
  std::vector<SafetensorsLayout> layouts;
  std::int64_t total = 0;
  for (const FileRecord& shard : shards)
    total += layouts.emplace_back(shard_layout(shard.ranges)).file_bytes();
  // Each byte counts twice: written, then synced.
  std::int64_t done = 0;
  const auto report = [&](std::int64_t more) {
    check_not_stopped(stop);
    if (training_waits_) options_.progress("saving the checkpoint", (done + more) / 2, total);
  };

  const Disk& disk = folder_.disk();
  disk.create_folder(partial_);
  std::vector<File> files;
  // What is left of the snapshot's block, which may reach into the next file.
  std::span<const std::byte> block;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const File& file = files.emplace_back(disk.create(partial_ / shards[i].name));
    std::int64_t& offset = shards[i].bytes;
    Checksum checksum;
    const auto append = [&](std::span<const std::byte> bytes) {
      checksum.add(bytes);
      disk.write(file, offset, bytes);
      offset += std::ssize(bytes);
      done += std::ssize(bytes);
      report(0);
    };
    append(std::as_bytes(std::span(layouts[i].header())));
    while (offset < layouts[i].file_bytes()) {
      if (block.empty()) block = std::as_bytes(snapshot_->next());
      const std::int64_t count = std::min(std::ssize(block), layouts[i].file_bytes() - offset);
      append(block.first(count));
      block = block.subspan(count);
    }
    shards[i].checksum = checksum.text();
  }
  snapshot_->close();
  for (const File& file : files) {
    disk.sync(file, report);
    done += file.size();
  }
  return shards;
}

std::optional<std::string> Saver::collect_shards(const std::stop_token& stop) {
  std::optional<std::string> failure;
  for (int rank = 0; rank < group_.world_size(); ++rank) {
    const std::string report_key = key(number_, std::to_string(rank));
    const std::string report = await(group_.store(), report_key, stop);
    group_.store().erase(report_key);
    if (!report.starts_with(kFailed)) {
      std::ranges::move(parse_file_records(report), std::back_inserter(manifest_.files));
    } else if (!failure) {
      failure = report;
    }
  }
  return failure;
}

void Saver::complete_and_publish() {
  check_coverage(manifest_);
  for (const FileRecord& shard : manifest_.files) {
    try {
      check_size(partial_, shard);
    } catch (const Error& error) {
      throw Error("as rank 0 sees it, {}; output_dir must be on a file system that all hosts share",
                  error.what());
    }
  }
  folder_.disk().write_files(partial_, options_.attachments);
  for (const auto& [name, content] : options_.attachments) {
    manifest_.files.push_back({.name = name, .bytes = std::ssize(content), .checksum = checksum_of(content)});
  }
  folder_.disk().write_file(partial_ / kManifestFile, to_text(manifest_));
  options_.before_publish();
  folder_.publish(partial_, manifest_.step);
  options_.published(manifest_.step);
}

void Saver::prune() {
  try {
    folder_.prune(manifest_.step, options_.keep, pruned_step_, best_);
    // The best one may be temporary, and due to go once it is beaten.
    pruned_step_ = std::min(manifest_.step, best_.value_or(manifest_.step));
    if (options_.drops_old_moments) folder_.drop_moments(manifest_.step);
  } catch (const Error& error) {
    options_.notify(fmt::format("an old checkpoint stays on disk: {}", error.what()));
  }
}

std::string Saver::record_failure(const std::exception& error) {
  const std::string message = fmt::format("{} was not saved, and the checkpoints before it are untouched: {}",
                                          folder_.checkpoint(manifest_.step).string(), error.what());
  const std::lock_guard lock(mutex_);
  if (!failure_) {
    failure_ = dynamic_cast<const PeerError*>(&error) != nullptr
                   ? std::make_exception_ptr(PeerError("{}", message))
                   : std::make_exception_ptr(Error("{}", message));
  }
  return fmt::format("{}rank {} failed: {}", kFailed, group_.rank(), message);
}

void Saver::throw_own_failure() {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

std::string Saver::key(std::int64_t save, const std::string& what) const {
  return fmt::format("checkpoint/{}/save/{}/{}", group_.token(), save, what);
}

}  // namespace shardrun::checkpoint
