#include "runtime/hub/dataset_card.h"

#include <map>
#include <sstream>

#include <nlohmann/json.hpp>
#include <yaml-cpp/yaml.h>

#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/base/input_limits.h"
#include "runtime/base/text.h"
#include "runtime/hub/cache.h"

namespace shardrun::hub {
namespace {

using Json = nlohmann::json;

/// Cards with thousands of subsets take a few megabytes.
constexpr std::size_t kMaxCardBytes = 16 << 20;

/// The text between the two lines of dashes with which a card starts. Empty if it has none.
std::string front_matter(std::string text) {
  std::erase(text, '\r');
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  std::istringstream lines(text);
  std::string line;
  if (!std::getline(lines >> std::ws, line) || trimmed(line) != "---") return "";
  // The first line stays, so that an error's line number is the file's.
  for (std::string yaml = "\n"; std::getline(lines, line); yaml += line + '\n') {
    if (line.starts_with("---") && trimmed(line) == "---") return yaml;
  }
  return "";
}

/// A null node if `node` is no mapping or lacks the key.
YAML::Node member(const YAML::Node& node, const char* key) {
  return node.IsMap() && node[key] ? node[key] : YAML::Node();
}

/// YAML cards write one item in place of a list of one.
std::vector<YAML::Node> items_of(const YAML::Node& node) {
  if (node.IsNull()) return {};
  if (!node.IsSequence()) return {node};
  return {node.begin(), node.end()};
}

/// Passes one top-level key to `use`. The YAML file beside the card overrides the card.
template <typename Use>
void with_card_key(const std::filesystem::path& folder, const char* key, const Use& use) {
  for (const std::filesystem::path& file : {folder / kCardFiles[1], folder / kCardFiles[0]}) {
    if (!is_there(file)) continue;
    const std::string text = read_file(file, kMaxCardBytes);
    try {
      const YAML::Node value = member(YAML::Load(file.extension() == ".md" ? front_matter(text) : text), key);
      if (!value.IsNull()) return use(value);
    } catch (const YAML::Exception& error) {
      throw InputError("{}, line {}: this is not a valid data set card: {}", file.string(),
                       error.mark.line + 1, error.msg);
    }
  }
}

SplitPatterns patterns_of(const YAML::Node& data_files) {
  SplitPatterns splits;
  std::vector<std::string> unnamed;
  for (const YAML::Node& item : items_of(data_files)) {
    if (item.IsScalar()) {
      unnamed.push_back(item.Scalar());
      continue;
    }
    if (!member(item, "split").IsScalar() || member(item, "path").IsNull())
      throw YAML::Exception(item.Mark(), "an entry of data_files needs a split and a path");
    splits.push_back({item["split"].Scalar(), {}});
    for (const YAML::Node& path : items_of(item["path"]))
      splits.back().second.push_back(path.as<std::string>());
  }
  if (!unnamed.empty()) splits.emplace_back("train", unnamed);
  return splits;
}

DatasetSubset subset_of(const YAML::Node& entry) {
  if (!member(entry, "config_name").IsScalar())
    throw YAML::Exception(entry.Mark(), "an entry of configs needs a config_name");
  DatasetSubset subset{.name = entry["config_name"].Scalar(),
                       .is_default = member(entry, "default").as<bool>(false),
                       .data_dir = member(entry, "data_dir").Scalar(),
                       .data_files = patterns_of(member(entry, "data_files"))};
  for (const char* option : {"field", "names", "column_names", "columns", "usecols", "skiprows", "skipfooter",
                             "nrows", "comment", "filters", "sample_by"}) {
    if (!member(entry, option).IsNull()) subset.reader_option = option;
  }
  return subset;
}

/// Null unless the type is a class label, whose names are a list or are keyed by their ids.
Json class_label(const YAML::Node& type) {
  const YAML::Node names = member(member(type, "class_label"), "names");
  std::map<std::int64_t, std::string> by_id;
  for (const auto& entry : names) {
    if (names.IsMap()) {
      by_id[entry.first.as<std::int64_t>()] = entry.second.Scalar();
    } else {
      by_id.emplace(std::ssize(by_id), entry.Scalar());
    }
  }
  if (by_id.empty()) return nullptr;
  if (by_id.begin()->first != 0 || by_id.rbegin()->first + 1 != std::ssize(by_id))
    throw YAML::Exception(names.Mark(), "the ids of a class_label must count from 0 without a gap");
  Json label = {{"_type", "ClassLabel"}, {"names", Json::array()}};
  for (const auto& [id, name] : by_id) label["names"].push_back(name);
  return label;
}

Json class_columns(const YAML::Node& features) {
  Json columns = Json::object();
  for (const YAML::Node& column : items_of(features)) {
    const std::string name = member(column, "name").Scalar();
    if (Json label = class_label(member(column, "dtype")); !label.is_null()) columns[name] = label;
    for (const char* list : {"list", "sequence", "large_list"}) {
      if (Json label = class_label(member(column, list)); !label.is_null())
        columns[name] = {{"_type", "List"}, {"feature", label}};
    }
  }
  return columns;
}

/// Earlier releases of `datasets` described the columns in a file of their own.
Json legacy_columns(const std::filesystem::path& file, const std::string& subset) {
  if (!is_there(file)) return nullptr;
  Json infos = Json::parse(read_json_file(file), nullptr, /*allow_exceptions=*/false);
  if (!infos.is_object()) return nullptr;
  Json& info = infos.size() == 1 ? infos.front() : infos[subset];
  return info.is_object() ? info["features"] : Json();
}

}  // namespace

std::vector<DatasetSubset> read_subsets(const std::filesystem::path& folder) {
  std::vector<DatasetSubset> subsets;
  with_card_key(folder, "configs", [&](const YAML::Node& configs) {
    for (const YAML::Node& entry : items_of(configs)) subsets.push_back(subset_of(entry));
  });
  return subsets;
}

std::string read_class_features(const std::filesystem::path& folder, const std::string& subset) {
  Json columns;
  with_card_key(folder, "dataset_info", [&](const YAML::Node& infos) {
    for (const YAML::Node& info : items_of(infos)) {
      const YAML::Node name = member(info, "config_name");
      const bool is_only = items_of(infos).size() == 1 && subset == "default";
      if (is_only || (name.IsNull() ? "default" : name.Scalar()) == subset)
        columns = class_columns(member(info, "features"));
    }
  });
  if (columns.is_null()) columns = legacy_columns(folder / kCardFiles[2], subset);
  if (!columns.is_object() || columns.empty()) return "";
  Json described;
  described["info"]["features"] = columns;
  return described.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace shardrun::hub
