#include "runtime/hub/cache.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <fstream>
#include <memory>
#include <random>
#include <thread>

#include <fcntl.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>
#include <openssl/evp.h>
#include <sys/file.h>

#include "runtime/base/error.h"

namespace shardrun::hub {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* kAbsentFolder = ".no_exist";
constexpr const char* kOwnFolder = ".shardrun";
constexpr const char* kPartialSuffix = ".incomplete";
constexpr std::size_t kSha1Digits = 40;
constexpr std::size_t kSha256Digits = 64;

std::string folder_name(Kind kind, std::string id) {
  if (const std::size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  return fmt::format("{}--{}", plural_of(kind), id);
}

std::optional<std::vector<std::string>> read_list(const fs::path& file) {
  std::ifstream lines(file);
  if (!lines) return std::nullopt;
  std::vector<std::string> names;
  for (std::string line; std::getline(lines, line);) names.push_back(line);
  return names;
}

void link(const fs::path& blob, const fs::path& pointer) {
  fs::create_directories(pointer.parent_path());
  if (fs::exists(pointer)) return;
  std::error_code failure;
  // What is left of a link whose blob was deleted.
  fs::remove(pointer, failure);
  fs::create_symlink(blob.lexically_relative(pointer.parent_path()), pointer, failure);
  // Some file systems have no symbolic links.
  if (failure && !fs::exists(pointer)) fs::rename(blob, pointer);
}

void write_if_possible(const fs::path& file, std::string_view content) {
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  try {
    write_file_atomically(file, content);
  } catch (const Error&) {
    return;
  }
}

/// How much of the blob another process has downloaded. Its partial file may have a random name.
std::int64_t bytes_so_far(const fs::path& blob) {
  std::int64_t total = 0;
  std::error_code failure;
  for (const fs::path& file : fs::directory_iterator(blob.parent_path(), failure)) {
    if (!file.native().starts_with(blob.native()) || file.extension() != kPartialSuffix) continue;
    const std::uintmax_t size = fs::file_size(file, failure);
    if (!failure) total += static_cast<std::int64_t>(size);
  }
  return total;
}

std::string digest(const EVP_MD* kind, std::string_view prefix, const File& file,
                   const std::function<void(std::int64_t)>& reading) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!context || EVP_DigestInit(context.get(), kind) != 1) throw Error("OpenSSL cannot compute a hash");
  EVP_DigestUpdate(context.get(), prefix.data(), prefix.size());
  std::int64_t done = 0;
  file.read_blocks([&](std::span<const std::byte> block) {
    EVP_DigestUpdate(context.get(), block.data(), block.size());
    reading(done += std::ssize(block));
  });
  std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
  unsigned count = 0;
  EVP_DigestFinal(context.get(), bytes.data(), &count);
  return fmt::format("{:02x}", fmt::join(std::span(bytes).first(count), ""));
}

bool is_hex(std::string_view text, std::size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

/// On the hub, a large file's ETag is its SHA-256 and a small one's its hash in git. A mirror's may be
/// anything.
bool is_hash(std::string_view etag) { return is_hex(etag, kSha1Digits) || is_hex(etag, kSha256Digits); }

/// Whether the file's content has the hash that `etag` is. `reading` is told how many bytes have been read.
bool has_hash(const File& file, std::string_view etag, const std::function<void(std::int64_t)>& reading) {
  if (etag.size() == kSha256Digits) return digest(EVP_sha256(), "", file, reading) == etag;
  // A mirror's ETag of this length may be the SHA-1 of the content alone.
  return digest(EVP_sha1(), fmt::format("blob {}", file.size()) + '\0', file, reading) == etag ||
         digest(EVP_sha1(), "", file, reading) == etag;
}

/// Returns whether `partial` came out right, and so became the blob.
bool make_blob(const fs::path& blob, const fs::path& partial, const Cache::Complete& complete,
               const Cache::Report& report) {
  const File file(partial, O_RDWR | O_CREAT);
  complete(file);
  const std::string etag = blob.filename();
  std::error_code failure;
  if (is_hash(etag) && !has_hash(file, etag, [&](std::int64_t bytes) { report("checking", bytes); })) {
    fs::remove(partial, failure);
    return false;
  }
  file.sync();
  fs::rename(partial, blob, failure);
  if (!fs::exists(blob)) throw Error("cannot create {}: {}", blob.string(), failure.message());
  return true;
}

/// What an earlier process left is resumed only where the hash will show whether it was right.
bool download_blob(const fs::path& blob, const Cache::Complete& complete, const Cache::Report& report) {
  if (is_hash(blob.filename().native()) && make_blob(blob, blob.string() + kPartialSuffix, complete, report))
    return true;
  const fs::path own = fmt::format("{}.{:08x}{}", blob.string(), std::random_device()(), kPartialSuffix);
  try {
    return make_blob(blob, own, complete, report);
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove(own, ignored);
    throw;
  }
}

}  // namespace

Cache::Cache(const fs::path& root, Kind kind, const std::string& id)
    : folder_(fs::absolute(root) / folder_name(kind, id)),
      locks_(fs::absolute(root) / ".locks" / folder_name(kind, id)) {}

std::optional<std::string> Cache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  return is_plain_name(commit) ? std::optional(commit) : std::nullopt;
}

fs::path Cache::snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

std::optional<std::vector<std::string>> Cache::tree(const std::string& commit) const {
  nlohmann::json tree =
      nlohmann::json::parse(std::ifstream(folder_ / "trees" / (commit + ".json")), nullptr, false);
  if (!tree.is_object() || tree["format_version"] != 1 || !tree["files"].is_object()) return std::nullopt;
  std::vector<std::string> names;
  for (const auto& file : tree["files"].items()) names.push_back(file.key());
  return names;
}

bool Cache::known_absent(const std::string& commit, const std::string& name) const {
  if (is_there(folder_ / kAbsentFolder / commit / name)) return true;
  const std::optional<std::vector<std::string>> names = tree(commit);
  return names && std::ranges::count(*names, name) == 0;
}

bool Cache::was_missing(const std::string& commit, const std::string& name) const {
  return is_there(folder_ / kOwnFolder / commit / name);
}

std::optional<std::vector<std::string>> Cache::listing(const std::string& commit,
                                                       const std::string& subfolder) const {
  std::optional<std::vector<std::string>> names = tree(commit);
  if (!names) names = read_list(folder_ / kOwnFolder / commit / (subfolder + ".list"));
  if (names) std::erase_if(*names, [&](const std::string& name) { return !lies_in(name, subfolder); });
  return names;
}

std::optional<std::vector<std::string>> Cache::all_files(const std::string& commit) const {
  std::optional<std::vector<std::string>> names = tree(commit);
  if (!names) names = read_list(folder_ / kOwnFolder / (commit + ".list"));
  if (names) std::erase_if(*names, [](const std::string& name) { return !stays_inside(name); });
  return names;
}

void Cache::note_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) write_if_possible(folder_ / "refs" / revision, commit);
}

void Cache::note_absent(const std::string& commit, const std::string& name, bool for_certain) const {
  const fs::path mark = folder_ / (for_certain ? kAbsentFolder : kOwnFolder) / commit / name;
  std::error_code ignored;
  fs::create_directories(mark.parent_path(), ignored);
  const std::ofstream created(mark);
}

void Cache::forget_absent(const std::string& commit, const std::string& name) const {
  std::error_code ignored;
  for (const char* marks : {kAbsentFolder, kOwnFolder}) fs::remove(folder_ / marks / commit / name, ignored);
}

void Cache::note_listing(const std::string& commit, const std::string& subfolder,
                         const std::vector<std::string>& names) const {
  write_if_possible(folder_ / kOwnFolder / commit / (subfolder + ".list"),
                    fmt::to_string(fmt::join(names, "\n")));
}

void Cache::note_all_files(const std::string& commit, const std::vector<std::string>& names) const {
  write_if_possible(folder_ / kOwnFolder / (commit + ".list"), fmt::to_string(fmt::join(names, "\n")));
}

bool Cache::add(const std::string& commit, const std::string& name, const std::string& etag,
                const Complete& complete, const Report& report) const {
  const fs::path blob = folder_ / "blobs" / etag;
  fs::create_directories(blob.parent_path());
  fs::create_directories(locks_);
  const File lock(locks_ / (etag + ".lock"), O_RDWR | O_CREAT);
  // On a file system without locks all go ahead. They write the same bytes to the same offsets.
  while (::flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
    report("downloading", bytes_so_far(blob));
    std::this_thread::sleep_for(50ms);
  }
  if (fs::exists(snapshot(commit) / name)) return true;
  if (!fs::exists(blob) && !download_blob(blob, complete, report)) return false;
  link(blob, snapshot(commit) / name);
  return true;
}

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

bool is_plain_name(std::string_view name) {
  const auto plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return name.find_first_not_of('.') != std::string_view::npos && std::ranges::all_of(name, plain);
}

bool stays_inside(const fs::path& name) {
  return name.has_filename() && name.is_relative() && name.native().find('\0') == std::string::npos &&
         std::ranges::none_of(name, [](const fs::path& part) { return part == ".." || part == "."; });
}

bool lies_in(const fs::path& name, const std::string& subfolder) {
  return stays_inside(name) && name.parent_path() == subfolder;
}

bool is_commit(std::string_view revision) { return is_hex(revision, kSha1Digits); }

}  // namespace shardrun::hub
