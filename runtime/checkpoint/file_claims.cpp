#include "runtime/checkpoint/file_claims.h"

#include <algorithm>
#include <fstream>
#include <utility>

#include <fcntl.h>
#include <fmt/format.h>

#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/checkpoint/checksum.h"
#include "runtime/checkpoint/folder.h"

namespace shardrun::checkpoint {
namespace {

namespace fs = std::filesystem;

// These are in users' folders, so they must not change.
constexpr const char* kReplaceWord = "replace";
constexpr const char* kSetAsideWord = "set-aside";
constexpr const char* kAnywhere = "anywhere ";
constexpr const char* kInOutputDir = "here ";
constexpr std::int64_t kSamples = 1024;
constexpr std::int64_t kSampleBytes = 64 << 10;

/// The size, a checksum and the name. The checksum is of all of a small file, and of even samples of a
/// large one, so that it is quick at any size.
std::string signature_of(const fs::path& folder, const std::string& name) {
  const File file(folder / name, O_RDONLY);
  const std::int64_t size = file.size();
  const std::int64_t stride = std::max(kSampleBytes, size / kSamples);
  std::vector<std::byte> buffer(std::min(size, kSampleBytes));
  Checksum checksum;
  for (std::int64_t offset = 0; offset < size; offset += stride) {
    file.read_at(std::min(offset, size - std::ssize(buffer)), buffer);
    checksum.add(buffer);
  }
  return fmt::format("{} {} {}", size, checksum.text(), name);
}

}  // namespace

FileClaims::FileClaims(const fs::path& output_dir, const std::string& run_id)
    : output_dir_(output_dir), file_(output_dir / ".shardrun" / ("files-" + checksum_of(run_id))) {
  std::ifstream in(file_);
  for (std::string word, signature; in >> word && std::getline(in >> std::ws, signature);) {
    claims_[signature] = word == kReplaceWord ? Claim::kReplace : Claim::kSetAside;
  }
}

Claim FileClaims::claim_on(const fs::path& folder, const std::string& name) const {
  if (claims_.empty() || !fs::is_regular_file(folder / name)) return Claim::kNone;
  const std::string signature = signature_of(folder, name);
  for (const std::string& place : {std::string(kAnywhere), place_of(folder)}) {
    if (const auto found = claims_.find(place + signature); found != claims_.end()) return found->second;
  }
  return Claim::kNone;
}

void FileClaims::add_written(const fs::path& folder, const std::vector<std::string>& names) {
  append(Claim::kReplace, kAnywhere, folder, names);
}

void FileClaims::add(Claim claim, const fs::path& folder, const std::vector<std::string>& names) {
  append(claim, place_of(folder), folder, names);
}

std::string FileClaims::place_of(const fs::path& folder) const {
  return same_folder(folder, output_dir_) ? kInOutputDir : checksum_of(fs::absolute(folder).string()) + ' ';
}

void FileClaims::append(Claim claim, const std::string& place, const fs::path& folder,
                        const std::vector<std::string>& names) {
  std::string lines;
  for (const std::string& name : names) {
    const std::string signature = place + signature_of(folder, name);
    if (std::exchange(claims_[signature], claim) == claim) continue;
    // The line end comes first, so that a line that was cut short spoils no other.
    lines += fmt::format("\n{} {}", claim == Claim::kReplace ? kReplaceWord : kSetAsideWord, signature);
  }
  if (lines.empty() || file_.empty()) return;
  try {
    std::error_code ignored;
    fs::create_directory(file_.parent_path(), ignored);
    const File file(file_, O_WRONLY | O_CREAT | O_APPEND);
    file.write_at(file.size(), std::as_bytes(std::span(lines)));
    file.sync();
  } catch (const Error&) {
    return;
  }
}

bool same_content(const fs::path& a, const fs::path& b) {
  if (!fs::is_regular_file(a) || !fs::is_regular_file(b) || fs::file_size(a) != fs::file_size(b))
    return false;
  const File first(a, O_RDONLY);
  const File second(b, O_RDONLY);
  std::vector<std::byte> left;
  std::vector<std::byte> right;
  for (std::int64_t offset = 0, size = first.size(); offset < size; offset += std::ssize(left)) {
    left.resize(std::min(size - offset, 16 * kSampleBytes));
    right.resize(left.size());
    first.read_at(offset, left);
    second.read_at(offset, right);
    if (left != right) return false;
  }
  return true;
}

}  // namespace shardrun::checkpoint
