#include "worker/train/dataset_files.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include <fmt/ranges.h>

#include "runtime/hub/dataset_layout.h"
#include "runtime/hub/hub.h"

namespace shardrun::worker {
namespace {

/// Finds the files of a data set. Its result is a list of strings, so that a node's ranks can share it: the
/// commit, the card's features, and then pairs of a part's number and one of its files.
class DatasetLocator {
 public:
  enum Part { kTrain, kValidation, kTest, kMismatchedValidation, kMismatchedTest };

  DatasetLocator(const config::Job& job, const Progress& progress, const Notify& notify, const Team& team)
      : job_(job), dataset_(job.data.dataset), progress_(progress), notify_(notify), team_(team) {}

  std::string commit_key() const { return fmt::format("datasets/{}@{}", dataset_.name, dataset_.revision); }

  std::vector<std::string> locate(bool needs_classes) {
    request_.commit = agree_on_commit();
    const std::unique_ptr<hub::Repository> repository = hub::open(request_, progress_, notify_);
    hub::Listing listing = repository->list_all();
    // The job's own metrics are JSON Lines too.
    const std::string output = (job_.output_dir / "").lexically_relative(dataset_.name) / "";
    std::erase_if(listing.files,
                  [&](const std::string& file) { return !output.empty() && file.starts_with(output); });
    std::vector<std::string> card = hub::kCardFiles;
    std::erase_if(card,
                  [&](const std::string& name) { return std::ranges::count(listing.files, name) == 0; });
    const std::filesystem::path folder = repository->fetch_all(card);
    const hub::DatasetLayout layout({.name = dataset_.name,
                                     .folder = folder,
                                     .files = listing.files,
                                     .may_lack_files = !listing.is_whole,
                                     .subset = dataset_.config_name,
                                     .preferred_subset = dataset_.glue_task});
    const std::string features = hub::read_class_features(folder, layout.subset());
    choose_parts(layout, needs_classes && features.empty() && dataset_.class_names.empty());
    notify_(fmt::format("data set {}{}{}: {}", dataset_.name,
                        layout.subset() == "default" ? "" : ", subset " + layout.subset(),
                        request_.commit.empty() ? "" : ", at commit " + request_.commit.substr(0, 7),
                        fmt::join(uses_, ", ")));

    std::vector<std::string> fields{request_.commit, features};
    for (const auto& [part, file] : files_) {
      repository->fetch_all({file});
      fields.insert(fields.end(), {std::to_string(part), (folder / file).string()});
    }
    // Only now can the cache serve this commit offline, so only now does its branch move there.
    request_.moves_ref = !team_.pinned.contains(commit_key());
    hub::fetch(request_, progress_, notify_);
    return fields;
  }

 private:
  /// That of the run that is continued, or else the one that rank 0 finds. Empty for a folder.
  std::string agree_on_commit() const {
    if (team_.pinned.contains(commit_key())) return team_.pinned.at(commit_key());
    const std::string key = store_key(team_, "dataset commit");
    if (team_.rank > 0) return team_.store->get(key);
    const std::unique_ptr<hub::Repository> repository = hub::open(request_, progress_, notify_);
    const std::string commit = repository->commit();
    if (const std::string outage = repository->outage(); !outage.empty()) {
      notify_(fmt::format("using commit {} of {} from the cache ({})", commit.substr(0, 7), dataset_.name,
                          outage.substr(0, outage.find(';'))));
    }
    if (team_.store != nullptr) team_.store->set(key, commit);
    return commit;
  }

  void choose_parts(const hub::DatasetLayout& layout, bool needs_training_labels) {
    const auto take = [&](Part part, const std::string& split, const char* key, const char* use) {
      for (const std::string& file : layout.files_of(split, key)) files_.emplace_back(part, file);
      uses_.push_back(fmt::format("{} for {}", split, use));
    };
    const std::vector<std::string>& candidates = dataset_.validation_splits;
    const auto validation = std::ranges::find_if(candidates, [&](const std::string& split) {
      return layout.has(split) && (candidates.size() == 1 || split != dataset_.train_split);
    });
    const bool holds_out = validation == candidates.end() && job_.data.validation_split_percentage > 0;
    if (const bool trains = !job_.data.train_file.empty();
        trains || holds_out || (needs_training_labels && layout.has(dataset_.train_split))) {
      take(kTrain, dataset_.train_split, "train_split_name",
           trains      ? "training"
           : holds_out ? "evaluation"
                       : "its classes");
    }
    const bool is_mnli = dataset_.glue_task == "mnli";
    if (!candidates.empty() && !holds_out) {
      const std::string& split = validation != candidates.end() ? *validation : candidates.front();
      take(kValidation, split, "validation_split_name", "evaluation");
      if (is_mnli && split == "validation_matched" && layout.has("validation_mismatched"))
        take(kMismatchedValidation, "validation_mismatched", "validation_split_name", "the last evaluation");
    }
    if (dataset_.test_split.empty()) return;
    take(kTest, dataset_.test_split, "test_split_name", "prediction");
    if (is_mnli && dataset_.test_split == "test_matched" && layout.has("test_mismatched"))
      take(kMismatchedTest, "test_mismatched", "test_split_name", "prediction");
  }

  const config::Job& job_;
  const config::HubDataset& dataset_;
  const Progress& progress_;
  const Notify& notify_;
  const Team& team_;
  hub::Request request_{.name_or_path = dataset_.name,
                        .revision = dataset_.revision,
                        .cache_dir = job_.model.cache_dir,
                        .moves_ref = false,
                        .kind = hub::Kind::kDataset};
  std::vector<std::pair<Part, std::string>> files_;
  std::vector<std::string> uses_;
};

}  // namespace

DatasetFiles locate_dataset(config::DataConfig config, const config::Job& job, bool needs_classes,
                            const Progress& progress, const Notify& notify, const Team& team) {
  DatasetFiles found{.config = std::move(config)};
  config::DataConfig& data = found.config;
  if (data.dataset.name.empty()) return found;
  DatasetLocator locator(job, progress, notify, team);
  const std::vector<std::string> fields =
      once_per_node(team, "dataset", [&] { return locator.locate(needs_classes); });
  if (!fields.at(0).empty()) found.commits[locator.commit_key()] = fields[0];
  data.dataset.features = fields.at(1);

  config::DataFiles& train = data.train_file.empty() ? data.idle_train_file : data.train_file;
  train = {};
  if (!data.dataset.validation_splits.empty()) data.validation_file = {};
  if (!data.dataset.test_split.empty()) data.test_file = {};
  const std::array parts{&train, &data.validation_file, &data.test_file, &found.mismatched_validation,
                         &found.mismatched_test};
  for (std::size_t at = 2; at < fields.size(); at += 2)
    parts.at(std::stoul(fields[at]))->paths.emplace_back(fields.at(at + 1));
  if (!data.validation_file.empty()) data.validation_split_percentage = 0;
  return found;
}

}  // namespace shardrun::worker
