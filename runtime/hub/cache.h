#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/files.h"
#include "runtime/hub/hub.h"

namespace shardrun::hub {

/// One repository in huggingface_hub's cache, where a data set has `datasets` in place of `models`:
///   models--OWNER--NAME/blobs/ETAG                a file's content
///   models--OWNER--NAME/snapshots/COMMIT/FILE     a link to it
///   models--OWNER--NAME/refs/REVISION             the commit of a branch or tag
///   models--OWNER--NAME/.no_exist/COMMIT/FILE     a file that the commit is known not to have
///   models--OWNER--NAME/trees/COMMIT.json         all its files, which `hf download` writes and we only read
///   models--OWNER--NAME/.shardrun/COMMIT/NAME     ours: the mark of a 404 that gave no reason
///   models--OWNER--NAME/.shardrun/COMMIT/DIR.list ours: the files of a subfolder
///   models--OWNER--NAME/.shardrun/COMMIT.list     ours: all its files
///   .locks/models--OWNER--NAME/ETAG.lock          held by whoever downloads the blob
class Cache {
 public:
  Cache(const std::filesystem::path& root, Kind kind, const std::string& id);

  std::optional<std::string> commit_of(const std::string& revision) const;
  std::filesystem::path snapshot(const std::string& commit) const;
  bool known_absent(const std::string& commit, const std::string& name) const;
  /// It got a 404 that did not say why, as from a mirror that lacks it for now.
  bool was_missing(const std::string& commit, const std::string& name) const;
  std::optional<std::vector<std::string>> listing(const std::string& commit,
                                                  const std::string& subfolder) const;
  std::optional<std::vector<std::string>> all_files(const std::string& commit) const;

  /// These only save requests, so they pass over a cache that is read-only.
  void note_commit(const std::string& revision, const std::string& commit) const;
  void note_absent(const std::string& commit, const std::string& name, bool for_certain) const;
  void forget_absent(const std::string& commit, const std::string& name) const;
  void note_listing(const std::string& commit, const std::string& subfolder,
                    const std::vector<std::string>& names) const;
  void note_all_files(const std::string& commit, const std::vector<std::string>& names) const;

  /// Puts a file into a snapshot. If its blob is missing, one process calls `complete` on the part that
  /// is there, and the others wait. False if even a fresh download lacks the hash that the ETag gives.
  using Complete = std::function<void(const File& partial)>;
  using Report = std::function<void(std::string_view work, std::int64_t bytes)>;
  bool add(const std::string& commit, const std::string& name, const std::string& etag,
           const Complete& complete, const Report& report) const;

 private:
  std::optional<std::vector<std::string>> tree(const std::string& commit) const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

/// As the hub's URLs and the cache's folders have it.
inline const char* plural_of(Kind kind) { return kind == Kind::kModel ? "models" : "datasets"; }
/// For messages.
inline const char* noun_of(Kind kind) { return kind == Kind::kModel ? "model" : "data set"; }

/// False too for a path that cannot be looked at.
bool is_there(const std::filesystem::path& path);
/// Safe as one part of a path: letters, digits and "-_.", but not "." or "..".
bool is_plain_name(std::string_view name);
/// A relative path that stays inside the folder that it starts from.
bool stays_inside(const std::filesystem::path& name);
bool lies_in(const std::filesystem::path& name, const std::string& subfolder);
bool is_commit(std::string_view revision);

}  // namespace shardrun::hub
