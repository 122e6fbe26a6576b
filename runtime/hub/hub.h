#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "runtime/base/progress.h"

namespace shardrun::hub {

enum class Kind { kModel, kDataset };

struct Request {
  /// A folder, or a hub id.
  std::string name_or_path;
  std::string revision = "main";
  /// Empty: from the environment, as huggingface_hub does.
  std::string cache_dir;
  /// Fetched where the repository has them.
  std::vector<std::string> files;
  /// Also the weights, single or sharded: safetensors, or else PyTorch's. Having neither is an error.
  bool weights = false;
  /// The revision's commit, if another process has found it already, or a run has begun from it.
  std::string commit;
  /// If false, a revision that the cache knows keeps its commit there, and so stays usable offline.
  bool moves_ref = true;
  Kind kind = Kind::kModel;
};

struct Listing {
  std::vector<std::string> files;
  /// False if the hub could not be asked, and these are the files that the cache holds.
  bool is_whole = true;
};

/// A folder, or one commit of a repository, whose files go into the standard cache. Many processes may use it
/// at once. A file counts as absent only if the hub has said so, or in offline mode if the cache lacks it.
/// Everything here throws InputError.
class Repository {
 public:
  virtual ~Repository() = default;

  /// The commit, or empty for a folder. During an outage it is the cached commit, which changes once if the
  /// cache turns out to lack a file and the hub comes back with a newer one.
  virtual std::string commit() const = 0;
  /// What went wrong, if the cache has stood in for the hub.
  virtual std::string outage() const = 0;

  /// Downloads nothing.
  virtual bool has(const std::string& name) = 0;
  /// Returns the folder or the snapshot, with those of the files that exist.
  virtual std::filesystem::path fetch(const std::vector<std::string>& names) = 0;
  /// The same for files that must exist.
  virtual std::filesystem::path fetch_all(const std::vector<std::string>& names) = 0;
  /// Fetches optional files, whose absence during an outage is no reason to stop.
  virtual void fetch_if_reachable(const std::vector<std::string>& names) = 0;
  /// The files directly in a subfolder. If the hub does not list them, those that the cache knows of.
  virtual std::vector<std::string> list(const std::string& subfolder) = 0;
  /// The files at any depth.
  virtual Listing list_all() = 0;
  virtual void fetch_weights() = 0;
};

/// Finds the commit, and fetches nothing. Some mirrors name it only for a file that exists, so the request's
/// files should include one.
std::unique_ptr<Repository> open(const Request& request, const Progress& progress, const Notify& notify);

/// Opens the repository, and fetches what the request asks for.
std::filesystem::path fetch(const Request& request, const Progress& progress, const Notify& notify);

}  // namespace shardrun::hub
