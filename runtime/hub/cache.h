#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/base/files.h"

namespace shardrun::hub {

/// One repository in huggingface_hub's cache:
///   models--OWNER--NAME/blobs/ETAG                a file's content
///   models--OWNER--NAME/snapshots/COMMIT/FILE     a link to it
///   models--OWNER--NAME/refs/REVISION             the commit of a branch or tag
///   models--OWNER--NAME/.no_exist/COMMIT/FILE     a file that the commit is known not to have
///   .locks/models--OWNER--NAME/ETAG.lock          held by whoever downloads the blob
class Cache {
 public:
  Cache(const std::filesystem::path& root, const std::string& id);

  std::optional<std::string> commit_of(const std::string& revision) const;
  std::filesystem::path snapshot(const std::string& commit) const;
  bool known_absent(const std::string& commit, const std::string& name) const;

  /// These two only save requests, so they pass over a cache that is read-only.
  void note_commit(const std::string& revision, const std::string& commit) const;
  void note_absent(const std::string& commit, const std::string& name, bool absent = true) const;

  /// Puts a file into a snapshot. If its blob is missing, one process calls `complete` on the part that
  /// is there, and the others call `waiting` with its size until it is whole.
  void add(const std::string& commit, const std::string& name, const std::string& etag,
           const std::function<void(const File& partial)>& complete,
           const std::function<void(std::int64_t bytes)>& waiting) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

/// Safe as one part of a path: letters, digits and "-_.", but not "." or "..".
bool is_plain_name(std::string_view name);
/// A relative path that stays inside the folder that it starts from.
bool stays_inside(const std::filesystem::path& name);
bool is_commit(std::string_view revision);

}  // namespace shardrun::hub
