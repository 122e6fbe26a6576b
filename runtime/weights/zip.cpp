#include "runtime/weights/zip.h"

#include <algorithm>
#include <utility>

#include "runtime/weights/cursor.h"

namespace shardrun::weights {
namespace {

constexpr std::uint64_t kMaxEntries = 1'000'000;
constexpr std::int64_t kMaxDirectoryBytes = std::int64_t{1} << 27;
/// A 32-bit field with this value has its real one among the zip64 fields.
constexpr std::uint64_t kElsewhere = 0xffffffff;

/// A cursor just after a record's signature.
Cursor record_at(const File& file, std::uint64_t offset, std::string_view signature) {
  Cursor cursor(file, static_cast<std::int64_t>(offset), file.size());
  if (cursor.text(signature.size()) != signature) {
    fail_damaged(file, fmt::format("its zip directory points to byte {}, where no record starts", offset));
  }
  return cursor;
}

struct Directory {
  std::uint64_t entries = 0;
  std::uint64_t offset = 0;
};

Directory find_directory(const File& file) {
  constexpr std::int64_t kEndBytes = 22;
  constexpr std::int64_t kLongestComment = 0xffff;
  constexpr std::int64_t kLocatorBytes = 20;
  const std::int64_t start = std::max<std::int64_t>(file.size() - kEndBytes - kLongestComment, 0);
  const std::size_t found = Cursor(file, start, file.size()).text(file.size() - start).rfind("PK\5\6");
  if (found == std::string::npos) fail_damaged(file, "it is cut short, before its zip directory");
  const std::int64_t end = start + static_cast<std::int64_t>(found);

  if (Cursor locator(file, std::max<std::int64_t>(end - kLocatorBytes, 0), end);
      locator.text(4) == "PK\6\7") {
    locator.skip(4);
    Cursor wide = record_at(file, locator.number(8), "PK\6\6");
    wide.skip(28);
    const std::uint64_t entries = wide.number(8);
    wide.skip(8);
    return {entries, wide.number(8)};
  }
  Cursor narrow = record_at(file, end, "PK\5\6");
  narrow.skip(6);
  const std::uint64_t entries = narrow.number(2);
  narrow.skip(4);
  return {entries, narrow.number(4)};
}

/// Replaces each of `values` that is kElsewhere, in order, from an entry's `bytes` of extra fields.
void read_extra_fields(Cursor& cursor, std::uint64_t bytes, std::initializer_list<std::uint64_t*> values) {
  constexpr std::uint64_t kZip64 = 1;
  Cursor fields(cursor.file(), cursor.position(), cursor.position() + static_cast<std::int64_t>(bytes));
  cursor.skip(bytes);
  while (fields.position() + 4 <= cursor.position()) {
    const std::uint64_t kind = fields.number(2);
    const std::uint64_t size = fields.number(2);
    if (kind != kZip64) {
      fields.skip(size);
      continue;
    }
    for (std::uint64_t* field : values) {
      if (*field == kElsewhere) *field = fields.number(8);
    }
    return;
  }
}

Stretch content_of(const File& file, std::uint64_t header, std::uint64_t bytes) {
  Cursor cursor = record_at(file, header, "PK\3\4");
  cursor.skip(22);
  const std::uint64_t name_bytes = cursor.number(2);
  cursor.skip(name_bytes + cursor.number(2));
  const std::int64_t offset = cursor.position();
  cursor.skip(bytes);
  return {offset, cursor.position() - offset};
}

/// Adds the directory's next entry to `contents`.
void read_entry(Cursor& cursor, std::map<std::string, Stretch>& contents) {
  if (cursor.text(4) != "PK\1\2") fail_damaged(cursor.file(), "its zip directory has a broken entry");
  cursor.skip(4);
  const bool encrypted = (cursor.number(2) & 1U) != 0;
  const bool compressed = cursor.number(2) != 0;
  cursor.skip(8);
  std::uint64_t packed_bytes = cursor.number(4);
  std::uint64_t bytes = cursor.number(4);
  const std::uint64_t name_bytes = cursor.number(2);
  const std::uint64_t extra_bytes = cursor.number(2);
  const std::uint64_t comment_bytes = cursor.number(2);
  cursor.skip(8);
  std::uint64_t header = cursor.number(4);
  const std::string name = cursor.text(name_bytes);
  read_extra_fields(cursor, extra_bytes, {&bytes, &packed_bytes, &header});
  cursor.skip(comment_bytes);
  if (encrypted || compressed) {
    throw InputError(
        "{} has {:?} compressed or encrypted, which torch.save does not do to weights; load the model with "
        "transformers and call save_pretrained",
        cursor.file().path().string(), name);
  }
  contents[name] = content_of(cursor.file(), header, bytes);
}

}  // namespace

std::map<std::string, Stretch> list_zip(const File& file) {
  const Directory directory = find_directory(file);
  if (directory.entries > kMaxEntries || std::cmp_greater(directory.offset, file.size())) {
    fail_damaged(file, fmt::format("its zip directory claims {} files at byte {}", directory.entries,
                                   directory.offset));
  }
  const auto begin = static_cast<std::int64_t>(directory.offset);
  Cursor cursor(file, begin, begin + kMaxDirectoryBytes);
  std::map<std::string, Stretch> contents;
  for (std::uint64_t i = 0; i < directory.entries; ++i) read_entry(cursor, contents);
  return contents;
}

}  // namespace shardrun::weights
