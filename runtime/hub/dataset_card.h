#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace shardrun::hub {

/// The files that describe a data set. It may have any of them.
inline const std::vector<std::string> kCardFiles{"README.md", ".huggingface.yaml", "dataset_infos.json"};

/// Each split's name and its glob patterns.
using SplitPatterns = std::vector<std::pair<std::string, std::vector<std::string>>>;

/// One entry of a card's `configs`.
struct DatasetSubset {
  std::string name;
  bool is_default = false;
  /// The folder at which its patterns start.
  std::string data_dir;
  /// Empty if the files' names tell the splits.
  SplitPatterns data_files;
  /// An option for the file reader of `datasets` that changes the rows, if it has one.
  std::string reader_option;
};

/// The YAML at the top of a data set's README.md. Both functions throw InputError.
std::vector<DatasetSubset> read_subsets(const std::filesystem::path& folder);

/// The columns of classes that the card names, in the JSON that `datasets` stores in a Parquet file. Empty if
/// there are none.
std::string read_class_features(const std::filesystem::path& folder, const std::string& subset);

}  // namespace shardrun::hub
