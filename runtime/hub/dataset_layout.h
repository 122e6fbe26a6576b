#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "runtime/hub/dataset_card.h"

namespace shardrun::hub {

/// Which files of a data set make up each split, by the rules of the `datasets` library. Everything here
/// throws InputError.
class DatasetLayout {
 public:
  struct Options {
    /// The data set's id or folder.
    std::string name;
    /// Holds those of kCardFiles that it has.
    std::filesystem::path folder;
    /// The relative paths of all its files.
    std::vector<std::string> files;
    /// They are those that a cache happens to hold.
    bool may_lack_files = false;
    /// Empty: `preferred_subset` if there is one of that name, and otherwise the default.
    std::string subset;
    std::string preferred_subset;
  };

  explicit DatasetLayout(Options options);

  const std::string& subset() const { return subset_.name; }
  bool has(const std::string& split) const;
  /// In the order of their rows. `key` is the job's key that names another split.
  std::vector<std::string> files_of(const std::string& split, const std::string& key) const;

 private:
  DatasetSubset choose_subset() const;
  std::vector<std::string> matching(const std::string& pattern) const;
  SplitPatterns infer_splits() const;
  std::vector<std::string> keep_one_format(std::vector<std::string> files, const std::string& split) const;

  Options options_;
  DatasetSubset subset_;
  SplitPatterns splits_;
};

}  // namespace shardrun::hub
