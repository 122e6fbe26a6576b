#include "runtime/hub/hub.h"

#include <array>
#include <map>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/model_folder.h"
#include "runtime/hub/cache.h"
#include "runtime/hub/remote.h"

namespace shardrun::hub {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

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
  std::set<std::string> names;
  for (const auto& [tensor, name] : read_weight_map(index_file)) {
    if (!stays_inside(name)) {
      throw InputError("{} lists the shard {}, which is not a file inside the repository",
                       index_file.string(), name);
    }
    names.insert(name);
  }
  return names;
}

Names files_in(const fs::path& folder, const std::string& subfolder) {
  Names names;
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(folder / subfolder, ignored)) {
    if (fs::is_regular_file(file, ignored)) names.push_back(subfolder / file.filename());
  }
  return names;
}

Names files_below(const fs::path& folder) {
  Names names;
  std::error_code failure;
  const auto options =
      fs::directory_options::follow_directory_symlink | fs::directory_options::skip_permission_denied;
  for (fs::recursive_directory_iterator entry(folder, options, failure), end; !failure && entry != end;
       entry.increment(failure)) {
    std::error_code ignored;
    if (entry->path().filename() == ".git") entry.disable_recursion_pending();
    // A broken link stays, to be refused by name.
    if (!entry->is_directory(ignored)) names.push_back(entry->path().lexically_relative(folder));
  }
  if (failure) throw InputError("cannot list {}: {}", folder.string(), failure.message());
  return names;
}

const char* revision_key(Kind kind) { return kind == Kind::kModel ? "model_revision" : "dataset_revision"; }

class LocalFolder final : public Repository {
 public:
  explicit LocalFolder(fs::path path) : path_(std::move(path)) {}

  std::string commit() const override { return ""; }
  std::string outage() const override { return ""; }
  bool has(const std::string& name) override { return is_there(path_ / name); }
  fs::path fetch(const Names& /*names*/) override { return path_; }
  fs::path fetch_all(const Names& /*names*/) override { return path_; }
  void fetch_if_reachable(const Names& /*names*/) override {}
  Names list(const std::string& subfolder) override { return files_in(path_, subfolder); }
  Listing list_all() override { return {files_below(path_)}; }
  void fetch_weights() override {}

 private:
  fs::path path_;
};

class HubRepository final : public Repository {
 public:
  HubRepository(Request request, Settings settings, const Progress& progress, const Notify& notify)
      : request_(std::move(request)),
        settings_(std::move(settings)),
        progress_(progress),
        notify_(notify),
        cache_(settings_.cache, request_.kind, request_.name_or_path),
        remote_(settings_, request_.kind, request_.name_or_path, progress, notify) {
    const bool pinned = !request_.commit.empty() || is_commit(request_.revision);
    commit_ = request_.commit.empty() ? cache_.commit_of(request_.revision).value_or("") : request_.commit;
    const bool cached = !commit_.empty() && in_cache("");
    if (settings_.offline) {
      if (!cached) fail_offline("the files");
    } else if (!pinned) {
      fell_back_ = cached && !reachable();
      if (fell_back_ && remote_.asks_to_wait()) throw InputError("{}", outage_);
      if (!fell_back_) commit_ = newest_ ? *newest_ : resolve(Patience::kFull);
    }
  }

  std::string commit() const override { return commit_; }
  std::string outage() const override { return outage_; }

  bool has(const std::string& name) override { return in_cache(name) || look_up(name).exists; }

  fs::path fetch(const Names& names) override {
    for (std::string fetched; fetched != commit_;) {
      fetched = commit_;
      for (const std::string& name : names) get(name);
    }
    keeping([&] { fs::create_directories(snapshot()); });
    if (request_.moves_ref || !cache_.commit_of(request_.revision))
      cache_.note_commit(request_.revision, commit_);
    return snapshot();
  }

  fs::path fetch_all(const Names& names) override {
    for (const std::string& name : names) {
      if (get(name)) continue;
      if (settings_.offline) fail_offline(name.c_str());
      cache_.forget_absent(commit_, name);
      throw InputError("the hub lists {} in {}, but does not serve it; check HF_ENDPOINT and any proxy", name,
                       request_.name_or_path);
    }
    return snapshot();
  }

  void fetch_if_reachable(const Names& names) override {
    for (const std::string& name : names) {
      if (!in_cache(name) && !cache_.known_absent(commit_, name) && reachable()) get(name);
    }
  }

  Names list(const std::string& subfolder) override {
    std::optional<Names> names = cache_.listing(commit_, subfolder);
    if (!names && reachable()) {
      try {
        names = remote_.list(commit_, subfolder);
        cache_.note_listing(commit_, subfolder, *names);
      } catch (const InputError& error) {
        notify_(fmt::format("cannot list {} of {} ({}); going on without any that the cache lacks", subfolder,
                            request_.name_or_path, error.what()));
      }
    }
    return names ? *names : files_in(snapshot(), subfolder);
  }

  Listing list_all() override {
    if (const std::optional<Names> names = cache_.all_files(commit_)) return {*names};
    if (in_cache("") && !reachable()) return {.files = files_below(snapshot()), .is_whole = false};
    const std::optional<Names> names = remote_.list_all(commit_);
    if (!names) fail_commit_gone("files");
    cache_.note_all_files(commit_, *names);
    return {*names};
  }

  void fetch_weights() override {
    for (const char* name : kWeightFiles) {
      if (get(name) || get_shards(index_of(name))) return;
    }
    if (settings_.offline) fail_offline("the weights");
    // A mirror may gain the weights later, so the next run asks again.
    for (const char* name : kWeightFiles) {
      cache_.forget_absent(commit_, name);
      cache_.forget_absent(commit_, index_of(name));
    }
    throw InputError("{} has no {} and no {}; to train from scratch, give a folder with its config.json",
                     request_.name_or_path, kWeightFiles[0], kWeightFiles[1]);
  }

 private:
  fs::path snapshot() const { return cache_.snapshot(commit_); }

  bool in_cache(const std::string& name) const { return is_there(snapshot() / name); }

  [[noreturn]] void fail_offline(const char* what) const {
    throw InputError(
        "{:?} is not a folder, and the cache in {} lacks {} of its revision {}{}; unset {} to "
        "download it",
        request_.name_or_path, settings_.cache.string(), what, request_.revision,
        request_.commit.empty() ? "" : " at commit " + request_.commit,
        request_.kind == Kind::kDataset && settings_.datasets_offline ? "HF_DATASETS_OFFLINE"
                                                                      : "HF_HUB_OFFLINE");
  }

  [[noreturn]] void fail_commit_gone(const std::string& name) const {
    throw InputError(
        "this run began from commit {} of {}, which the hub no longer has, and the cache in {} lacks its {}. "
        "Restore that cache, or set {} to a commit with the same files; to start a new run, use "
        "another output_dir",
        commit_, request_.name_or_path, settings_.cache.string(), name, revision_key(request_.kind));
  }

  /// Runs `write`, and reports its failure as one of the cache's folder.
  void keeping(const std::function<void()>& write) const {
    try {
      write();
    } catch (const InputError&) {
      throw;
    } catch (const std::runtime_error& error) {
      throw InputError("cannot keep {} in the cache: {}; make room, or set HF_HOME to another folder",
                       request_.name_or_path, error.what());
    }
  }

  std::string resolve(Patience patience) {
    Names names{request_.kind == Kind::kModel ? "config.json" : "README.md"};
    names.insert(names.end(), request_.files.begin(), request_.files.end());
    for (const std::string& name : names) {
      const FileInfo info = describe(request_.revision, name, patience);
      if (!info.commit.empty()) return info.commit;
    }
    if (request_.kind == Kind::kModel) remote_.fail_not_found();
    // A data set needs no card, and no other name of its files is known.
    return *(newest_ = remote_.commit_of(request_.revision, patience));
  }

  /// Whether the hub answers. It is asked briefly, unless an earlier request has shown that.
  bool reachable() {
    if (settings_.offline || !outage_.empty()) return false;
    try {
      if (answers_.empty()) resolve(Patience::kBrief);
      return true;
    } catch (const InputError& error) {
      outage_ = error.what();
      return false;
    }
  }

  FileInfo describe(const std::string& revision, const std::string& name, Patience patience) {
    const std::pair key(revision, name);
    if (answers_.contains(key)) return answers_.at(key);
    FileInfo info = remote_.describe(revision, name, patience);
    // A stray 404 must not make the job train the weights of another format.
    if (!info.exists && !info.no_such_entry && !info.no_such_revision && is_weights_name(name)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(250));
      info = remote_.describe(revision, name, patience);
    }
    const bool as_given = revision == request_.revision;
    if (info.no_such_revision) {
      if (!as_given) fail_commit_gone(name);
      throw InputError("{} has no branch, tag or commit {:?}; check {}", request_.name_or_path, revision,
                       revision_key(request_.kind));
    }
    if ((!as_given || is_commit(revision)) && !info.commit.empty() && info.commit != revision) {
      throw InputError(
          "{} of {} was asked for at commit {}, and the answer is of commit {}; check HF_ENDPOINT and any "
          "proxy",
          name, request_.name_or_path, revision, info.commit);
    }
    if (as_given && !info.commit.empty()) newest_ = info.commit;
    return answers_[key] = info;
  }

  /// For a file that the snapshot lacks.
  FileInfo look_up(const std::string& name) {
    if (settings_.offline || cache_.known_absent(commit_, name)) return {};
    if (cache_.was_missing(commit_, name) && !reachable()) return {};
    if (std::exchange(fell_back_, false)) commit_ = resolve(Patience::kFull);
    // Mirrors know a branch better than its commit, but the branch may have moved on meanwhile.
    FileInfo info = describe(request_.revision, name, Patience::kFull);
    if ((info.commit.empty() ? newest_.value_or(commit_) : info.commit) != commit_) {
      const bool on_branch = info.exists;
      info = describe(commit_, name, Patience::kFull);
      // Some mirrors give the same 404 for a commit as for a file.
      if (on_branch && info.commit.empty() && name == "config.json") fail_commit_gone(name);
    }
    outage_.clear();
    if (!info.exists) cache_.note_absent(commit_, name, info.no_such_entry);
    return info;
  }

  /// Returns whether the repository has the file.
  bool get(const std::string& name) {
    if (in_cache(name)) return true;
    const FileInfo info = look_up(name);
    if (!info.exists) return false;
    const auto report = [&](std::string_view work, std::int64_t bytes) {
      progress_(fmt::format("{} {}", work, name), bytes, info.size.value_or(0));
    };
    keeping([&] {
      const auto complete = [&](const File& partial) { remote_.download(name, info, partial); };
      if (!cache_.add(commit_, name, info.etag, complete, report)) remote_.fail_damaged(name, info);
    });
    return true;
  }

  /// Returns whether the repository has the index.
  bool get_shards(const std::string& index) {
    if (!get(index)) return false;
    for (const std::string& shard : shard_names(snapshot() / index)) {
      if (get(shard)) continue;
      if (settings_.offline) fail_offline("the weights");
      cache_.forget_absent(commit_, shard);
      throw InputError("{} lacks {}, which its {} lists", request_.name_or_path, shard, index);
    }
    return true;
  }

  Request request_;
  Settings settings_;
  Progress progress_;
  Notify notify_;
  Cache cache_;
  Remote remote_;
  std::string commit_;
  /// The revision's commit on the hub, once it has been asked for.
  std::optional<std::string> newest_;
  /// The hub did not answer, so `commit_` is the one that the cache has.
  bool fell_back_ = false;
  std::string outage_;
  /// By revision and name.
  std::map<std::pair<std::string, std::string>, FileInfo> answers_;
};

}  // namespace

std::unique_ptr<Repository> open(const Request& request, const Progress& progress, const Notify& notify) {
  const std::string& name = request.name_or_path;
  std::error_code ignored;
  if (fs::is_directory(name, ignored)) return std::make_unique<LocalFolder>(name);
  const bool is_model = request.kind == Kind::kModel;
  if (is_there(name)) {
    if (is_model) throw InputError("{} is a file; give the folder with config.json, or a hub id", name);
    throw InputError("dataset_name is {}, which is {}", name,
                     name.ends_with(".py")
                         ? "a loading script, and no script is run; name files of rows in train_file"
                         : "a file; name it in train_file");
  }
  if (!is_hub_id(name)) {
    throw InputError("there is no folder {}; give a {}'s folder, or a hub id such as owner/name", name,
                     noun_of(request.kind));
  }
  if (!stays_inside(request.revision)) {
    throw InputError("{} is {:?}; give a branch, a tag or a commit", revision_key(request.kind),
                     request.revision);
  }
  Settings settings = settings_from_environment();
  settings.offline = settings.offline || (!is_model && settings.datasets_offline);
  if (!request.cache_dir.empty()) settings.cache = request.cache_dir;
  return std::make_unique<HubRepository>(request, std::move(settings), progress, notify);
}

fs::path fetch(const Request& request, const Progress& progress, const Notify& notify) {
  const std::unique_ptr<Repository> repository = open(request, progress, notify);
  if (request.weights) repository->fetch_weights();
  return repository->fetch(request.files);
}

}  // namespace shardrun::hub
