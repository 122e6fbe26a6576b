#include "runtime/hub/hub.h"

#include <algorithm>
#include <array>
#include <set>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/input_limits.h"
#include "runtime/hub/cache.h"
#include "runtime/hub/remote.h"

namespace shardrun::hub {
namespace {

namespace fs = std::filesystem;

/// In the order of preference. Each may instead be in shards, under an index.
constexpr std::array kWeightFiles{"model.safetensors", "pytorch_model.bin"};

std::string index_of(const std::string& weights) { return weights + ".index.json"; }

/// "name" or "owner/name".
bool is_hub_id(std::string_view id) {
  const std::size_t slash = id.find('/');
  return is_plain_name(id.substr(0, slash)) &&
         (slash == std::string_view::npos || is_plain_name(id.substr(slash + 1)));
}

std::set<std::string> shard_names(const fs::path& index_file) {
  const nlohmann::json index = nlohmann::json::parse(read_json_file(index_file), nullptr, false);
  if (!index.is_object() || !index.contains("weight_map") || index["weight_map"].empty()) {
    throw InputError("{} is not a JSON object with a weight_map", index_file.string());
  }
  std::set<std::string> names;
  for (const nlohmann::json& name : index["weight_map"]) {
    if (!name.is_string() || !stays_inside(name.get<std::string>())) {
      throw InputError("{} lists the shard {}, which is not a file inside the repository",
                       index_file.string(), name.is_string() ? name.get<std::string>() : name.type_name());
    }
    names.insert(name.get<std::string>());
  }
  return names;
}

/// Whether the weights that a reader would choose are all there.
bool has_weights(const fs::path& snapshot) {
  const auto has = [&](const std::string& name) { return fs::exists(snapshot / name); };
  for (const char* name : kWeightFiles) {
    if (has(name)) return true;
    if (has(index_of(name))) return std::ranges::all_of(shard_names(snapshot / index_of(name)), has);
  }
  return false;
}

class Fetcher {
 public:
  Fetcher(const Request& request, const Settings& settings, const Progress& progress)
      : request_(request),
        progress_(progress),
        cache_(settings.cache, request.name_or_path),
        remote_(settings, request.name_or_path) {}

  /// The revision's snapshot, if it will do without the network. As in transformers, a file that is
  /// neither there nor known to be absent then counts as absent. But when that leaves none of the files,
  /// it is the network's failure that the user must hear of, unless they chose to be offline.
  std::optional<fs::path> cached(bool offline) const {
    const std::optional<std::string> commit = cache_.commit_of(request_.revision);
    if (!commit || !fs::exists(cache_.snapshot(*commit))) return std::nullopt;
    const fs::path snapshot = cache_.snapshot(*commit);
    const auto has = [&](const std::string& name) { return fs::exists(snapshot / name); };
    const auto absent = [&](const std::string& name) { return cache_.known_absent(*commit, name); };
    const bool will_do = request_.weights ? has_weights(snapshot)
                                          : offline || std::ranges::any_of(request_.files, has) ||
                                                std::ranges::all_of(request_.files, absent);
    return will_do ? std::optional(snapshot) : std::nullopt;
  }

  /// With all in the cache this costs one request, or none for a revision that is a commit.
  fs::path online() {
    const std::optional<fs::path> fallback = cached(false);
    try {
      commit_ = is_commit(request_.revision) ? request_.revision : resolve(!fallback);
    } catch (const InputError&) {
      if (fallback) return *fallback;
      throw;
    }
    for (const std::string& name : request_.files) get(name);
    if (request_.weights) get_weights();
    fs::create_directories(cache_.snapshot(commit_));
    // Last, so that a download that fails leaves the revision at a snapshot that works.
    cache_.note_commit(request_.revision, commit_);
    return cache_.snapshot(commit_);
  }

  bool has(const std::string& name, bool offline) {
    const std::optional<std::string> commit = cache_.commit_of(request_.revision);
    if (commit && fs::exists(cache_.snapshot(*commit) / name)) return true;
    if (offline || (commit && cache_.known_absent(*commit, name))) return false;
    try {
      return remote_.describe(request_.revision, name, /*patient=*/false).exists;
    } catch (const InputError&) {
      return false;
    }
  }

 private:
  std::string resolve(bool patient) {
    // Not every mirror names the commit in its answer for a missing file.
    std::vector<std::string> names{"config.json"};
    names.insert(names.end(), request_.files.begin(), request_.files.end());
    for (const std::string& name : names) {
      FileInfo info = remote_.describe(request_.revision, name, patient);
      if (!info.commit.empty()) return std::move(info.commit);
    }
    remote_.fail_not_found();
  }

  /// Returns whether the repository has the file.
  bool get(const std::string& name) {
    if (fs::exists(cache_.snapshot(commit_) / name)) return true;
    if (cache_.known_absent(commit_, name)) return false;
    // Mirrors know a branch better than its commit, but the branch may have moved on meanwhile.
    FileInfo info = remote_.describe(request_.revision, name);
    if (!info.commit.empty() && info.commit != commit_) info = remote_.describe(commit_, name);
    if (!info.exists) {
      cache_.note_absent(commit_, name);
      return false;
    }
    cache_.add(
        commit_, name, info.etag,
        [&](const File& partial) { remote_.download(name, info, partial, progress_); },
        [&](std::int64_t bytes) { progress_("downloading " + name, bytes, info.size.value_or(0)); });
    return true;
  }

  void get_weights() {
    for (const char* name : kWeightFiles) {
      if (get(name) || get_shards(index_of(name))) return;
    }
    // A mirror may gain the weights later, so the next run asks again.
    for (const char* name : kWeightFiles) {
      cache_.note_absent(commit_, name, false);
      cache_.note_absent(commit_, index_of(name), false);
    }
    throw InputError("{} has no {} and no {}; to train from scratch, give a folder with its config.json",
                     request_.name_or_path, kWeightFiles[0], kWeightFiles[1]);
  }

  /// Returns whether the repository has the index.
  bool get_shards(const std::string& index) {
    if (!get(index)) return false;
    for (const std::string& shard : shard_names(cache_.snapshot(commit_) / index)) {
      if (get(shard)) continue;
      cache_.note_absent(commit_, shard, false);
      throw InputError("{} lacks {}, which its {} lists", request_.name_or_path, shard, index);
    }
    return true;
  }

  const Request& request_;
  const Progress& progress_;
  Cache cache_;
  Remote remote_;
  std::string commit_;
};

fs::path fetch_from_hub(const Request& request, const Settings& settings, const Progress& progress) {
  Fetcher fetcher(request, settings, progress);
  if (!settings.offline) return fetcher.online();
  if (const std::optional<fs::path> snapshot = fetcher.cached(true)) return *snapshot;
  throw InputError(
      "{:?} is not a folder, and the cache in {} lacks {} of its revision {}; unset HF_HUB_OFFLINE to "
      "download it",
      request.name_or_path, settings.cache.string(), request.weights ? "the weights" : "the files",
      request.revision);
}

Settings settings_for(const Request& request) {
  Settings settings = settings_from_environment();
  if (!request.cache_dir.empty()) settings.cache = request.cache_dir;
  return settings;
}

}  // namespace

fs::path fetch(const Request& request, const Progress& progress) {
  const std::string& name = request.name_or_path;
  std::error_code ignored;
  if (fs::is_directory(name, ignored)) return name;
  if (fs::exists(name, ignored))
    throw InputError("{} is a file; give the folder with config.json, or a hub id", name);
  if (!is_hub_id(name))
    throw InputError("there is no folder {}; give a model's folder, or a hub id such as owner/name", name);
  if (!stays_inside(request.revision)) {
    throw InputError("model_revision is {:?}; give a branch, a tag or a commit", request.revision);
  }
  const Settings settings = settings_for(request);
  try {
    return fetch_from_hub(request, settings, progress);
  } catch (const InputError&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw InputError("cannot keep {} in the cache: {}; make room, or set HF_HOME to another folder", name,
                     error.what());
  }
}

bool has_file(const Request& request, const std::string& name) {
  const fs::path place = request.name_or_path;
  std::error_code ignored;
  if (fs::exists(place, ignored)) return fs::exists(place / name, ignored);
  if (!is_hub_id(request.name_or_path) || !stays_inside(request.revision) || !stays_inside(name))
    return false;
  const Settings settings = settings_for(request);
  const Progress silent;
  return Fetcher(request, settings, silent).has(name, settings.offline);
}

}  // namespace shardrun::hub
