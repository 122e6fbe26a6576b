#include "runtime/checkpoint/reader.h"

#include <algorithm>

#include <fcntl.h>

#include "runtime/base/files.h"
#include "runtime/checkpoint/checksum.h"
#include "runtime/checkpoint/limits.h"

namespace shardrun::checkpoint {
namespace {

namespace fs = std::filesystem;

/// Well inside the usual limit of 1024 descriptors, however many ranks wrote.
constexpr std::size_t kMaxOpenShards = 128;

}  // namespace

void check_size(const fs::path& folder, const FileRecord& file) {
  std::error_code ignored;
  if (!fs::is_regular_file(folder / file.name, ignored)) throw Error("{} is missing", file.name);
  // Opening makes NFS forget the size that it has cached.
  if (const std::int64_t bytes = File(folder / file.name, O_RDONLY).size(); bytes != file.bytes) {
    throw Error("{} has {} bytes, not {}", file.name, bytes, file.bytes);
  }
}

Reader::Reader(fs::path folder) : folder_(std::move(folder)), manifest_(read_manifest(folder_)) {
  for (const FileRecord& file : manifest_.files) {
    for (const StateRange& range : file.ranges) {
      if (range.numel > 0)
        pieces_[{range.parameter, range.slot}][range.begin + range.numel] = {&file, &range};
    }
  }
}

void Reader::check_sizes() const {
  for (const FileRecord& file : manifest_.files) check_size(folder_, file);
}

void Reader::verify(int rank, int world_size, const Progress& progress) const {
  std::vector<const FileRecord*> share;
  std::int64_t total = 0;
  for (std::size_t i = rank; i < manifest_.files.size(); i += world_size) {
    share.push_back(&manifest_.files[i]);
    check_size(folder_, *share.back());
    total += share.back()->bytes;
  }
  std::int64_t done = 0;
  for (const FileRecord* file : share) {
    Checksum checksum;
    File(folder_ / file->name, O_RDONLY).read_blocks([&](std::span<const std::byte> block) {
      checksum.add(block);
      progress("verifying the checkpoint", done += std::ssize(block), total);
    });
    if (checksum.text() != file->checksum) throw Error("{} does not match its checksum", file->name);
  }
}

void Reader::read(const StateRange& range, std::span<float> out) const {
  if (out.empty()) return;
  const auto pieces = pieces_.find({range.parameter, range.slot});
  if (pieces == pieces_.end() || range.begin < 0 ||
      range.begin + std::ssize(out) > pieces->second.rbegin()->first) {
    throw Error("{} lacks elements {} to {} of {}'s {}", folder_.string(), range.begin,
                range.begin + std::ssize(out), range.parameter, range.slot);
  }
  for (std::int64_t next = range.begin; !out.empty();) {
    const auto& [end, piece] = *pieces->second.upper_bound(next);
    const std::int64_t numel = std::min<std::int64_t>(end - next, std::ssize(out));
    open(*piece.file)->read(tensor_name(*piece.range), next - piece.range->begin, out.first(numel));
    out = out.subspan(numel);
    next += numel;
  }
}

Attachments Reader::attachments() const {
  Attachments attachments;
  for (const FileRecord& file : manifest_.files) {
    if (!is_shard_name(file.name))
      attachments[file.name] = read_file(folder_ / file.name, kMaxWholeFileBytes);
  }
  return attachments;
}

std::shared_ptr<const SafetensorsReader> Reader::open(const FileRecord& shard) const {
  const std::lock_guard lock(mutex_);
  if (const auto found = open_shards_.find(shard.name); found != open_shards_.end()) return found->second;
  if (open_shards_.size() == kMaxOpenShards) open_shards_.erase(std::prev(open_shards_.end()));
  return open_shards_[shard.name] = std::make_shared<const SafetensorsReader>(folder_ / shard.name);
}

}  // namespace shardrun::checkpoint
