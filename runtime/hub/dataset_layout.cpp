#include "runtime/hub/dataset_layout.h"

#include <algorithm>
#include <array>
#include <map>
#include <regex>
#include <set>
#include <sstream>
#include <utility>

#include <fmt/ranges.h>
#include <fnmatch.h>

#include "runtime/base/error.h"
#include "runtime/base/text.h"

namespace shardrun::hub {
namespace {

using Strings = std::vector<std::string>;

constexpr const char* kOwnFiles = "save its rows as Parquet, JSON Lines or CSV, and name them in train_file";

/// Without the empty pieces, and without the "." of a path.
Strings pieces_of(const std::string& text, char separator) {
  Strings pieces;
  std::istringstream stream(text);
  for (std::string piece; std::getline(stream, piece, separator);) {
    if (!piece.empty() && piece != ".") pieces.push_back(piece);
  }
  return pieces;
}

bool is_among(const std::string& word, const std::string& words) {
  return (' ' + words + ' ').find(' ' + word + ' ') != std::string::npos;
}

/// A part "**" stands for any number of folders, and at the end also for the file's name.
bool glob_matches(const Strings& pattern, const Strings& path) {
  // reached[n] says whether the pattern so far can match the first n parts of the path.
  std::vector<bool> reached(path.size() + 1);
  reached[0] = true;
  for (const std::string& part : pattern) {
    std::vector<bool> next(reached.size());
    for (std::size_t n = 1; n < next.size(); ++n) {
      next[n] = part == "**"
                    ? reached[n - 1] || next[n - 1]
                    : reached[n - 1] && ::fnmatch(part.c_str(), path[n - 1].c_str(), FNM_NOESCAPE) == 0;
    }
    if (part == "**" && &part != &pattern.back()) {
      for (std::size_t n = 0; n < next.size(); ++n) next[n] = next[n] || reached[n];
    }
    reached = std::move(next);
  }
  return reached.back();
}

/// A pattern must spell out each hidden name, each folder such as __pycache__, and a file of metadata.
bool is_asked_for(const Strings& pattern, const Strings& path) {
  const auto special = [](const Strings& parts) {
    const auto count = [&](std::string_view start, auto end) {
      return std::count_if(parts.begin(), end,
                           [&](const std::string& part) { return part.starts_with(start); });
    };
    return std::pair(count(".", parts.end()), count("__", parts.end() - 1));
  };
  const bool is_metadata =
      is_among(path.back(),
               "README.md config.json dataset_info.json dataset_infos.json dummy_data.zip dataset_dict.json");
  return special(pattern) == special(path) && (!is_metadata || pattern.back() == path.back());
}

/// A split's usual words, where they stand between separators in the name of a folder, or else of a file.
SplitPatterns keyword_patterns(bool in_folders) {
  constexpr std::array kKeywords{std::pair("train", "train training"),
                                 std::pair("validation", "validation valid dev val"),
                                 std::pair("test", "test testing eval evaluation")};
  const Strings forms = in_folders
                            ? Strings{"**/{0}/**", "**/{0}{1}*/**", "**/*{1}{0}/**", "**/*{1}{0}{1}*/**"}
                            : Strings{"**/{0}{1}*", "**/*{1}{0}{1}*"};
  SplitPatterns splits;
  for (const auto& [split, keywords] : kKeywords) {
    splits.push_back({split, {}});
    for (const std::string& keyword : pieces_of(keywords, ' ')) {
      for (const std::string& form : forms)
        splits.back().second.push_back(fmt::format(fmt::runtime(form), keyword, "[-._ 0-9]"));
    }
  }
  return splits;
}

/// All that follow the first dot of the file's name.
Strings extensions_of(const std::string& file) {
  const std::string name = std::filesystem::path(file).filename();
  return pieces_of(lower_case(name.substr(std::min(name.find('.'), name.size()))), '.');
}

struct DataFormat {
  const char* extensions;
  bool is_readable = true;
};

/// Among equally many files, an earlier format wins.
constexpr auto kDataFormats = std::to_array<DataFormat>({{"parquet"},
                                                         {"arrow lance vortex", false},
                                                         {"jsonl json ndjson"},
                                                         {"csv tsv"},
                                                         {"txt"},
                                                         {"zip tar xml h5 hdf5 conll conllu", false}});

bool has_format(const std::string& file, const char* extensions) {
  return std::ranges::any_of(extensions_of(file),
                             [&](const std::string& one) { return is_among(one, extensions); });
}

/// A cache that another program filled may lack shards, and their names say how many there are.
void check_shards(const Strings& files, const std::string& name) {
  const std::regex shard(R"((.*)-\d{5}-of-(\d{5})\D.*)");
  std::map<std::pair<std::string, int>, int> found;
  for (const std::string& file : std::set(files.begin(), files.end())) {
    if (std::smatch match; std::regex_match(file, match, shard)) ++found[{match[1], std::stoi(match[2])}];
  }
  for (const auto& [series, count] : found) {
    if (count >= series.second) continue;
    throw InputError("the cache has only {} of the {} files {}-* of {}; connect to the hub to get the others",
                     count, series.second, series.first, name);
  }
}

}  // namespace

DatasetLayout::DatasetLayout(Options options) : options_(std::move(options)) {
  std::ranges::sort(options_.files);
  const std::string script =
      pieces_of(options_.name, '/').empty() ? "" : pieces_of(options_.name, '/').back() + ".py";
  if (std::ranges::binary_search(options_.files, script)) {
    throw InputError(
        "{} is made by the loading script {}, and no script is run. If the hub has converted it, set "
        "dataset_revision to refs/convert/parquet; otherwise {}",
        options_.name, script, kOwnFiles);
  }
  subset_ = choose_subset();
  if (!subset_.reader_option.empty()) {
    throw InputError("the card of {} has its files read with the option {}, which is not supported; {}",
                     options_.name, subset_.reader_option, kOwnFiles);
  }
  splits_ = subset_.data_files.empty() ? infer_splits() : subset_.data_files;
}

DatasetSubset DatasetLayout::choose_subset() const {
  const std::vector<DatasetSubset> subsets = read_subsets(options_.folder);
  const std::string& wanted = options_.subset.empty() ? options_.preferred_subset : options_.subset;
  if (subsets.empty()) {
    // The hub's conversions to Parquet have no card, and a folder for each subset.
    const auto in_folder = [&](const std::string& file) { return file.starts_with(wanted + '/'); };
    if (std::ranges::any_of(options_.files, in_folder)) return {.name = wanted, .data_dir = wanted};
    if (options_.subset.empty() || options_.subset == "default") return {.name = "default"};
  }
  Strings names;
  for (const DatasetSubset& subset : subsets) {
    if (subset.name == wanted) return subset;
    names.push_back(subset.name);
  }
  if (!options_.subset.empty()) {
    throw InputError("dataset_config_name is {:?}, but {} has {}", wanted, options_.name,
                     names.empty() ? "no subsets; remove the key" : "these: " + some_of(names, 30));
  }
  for (const DatasetSubset& subset : subsets) {
    if (subsets.size() == 1 || subset.is_default || subset.name == "default") return subset;
  }
  throw InputError("{} has several subsets; set dataset_config_name to one of {}", options_.name,
                   some_of(names, 30));
}

Strings DatasetLayout::matching(const std::string& pattern) const {
  const Strings parts = pieces_of(subset_.data_dir + '/' + pattern, '/');
  Strings found;
  for (const std::string& file : options_.files) {
    const Strings path = pieces_of(file, '/');
    if (!path.empty() && glob_matches(parts, path) && is_asked_for(parts, path)) found.push_back(file);
  }
  return found;
}

SplitPatterns DatasetLayout::infer_splits() const {
  // This is how push_to_hub names its files.
  const std::string shard = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*";
  std::map<std::string, Strings> sharded;
  for (const std::string& file : matching("data/*" + shard)) {
    const std::string name = std::filesystem::path(file).filename();
    const std::string split = name.substr(0, name.rfind('-', name.rfind("-of-") - 1));
    sharded[split] = {fmt::format("data/{}{}", split, shard)};
  }
  if (!sharded.empty()) return {sharded.begin(), sharded.end()};

  for (const bool in_folders : {true, false}) {
    SplitPatterns splits = keyword_patterns(in_folders);
    std::erase_if(splits, [&](const auto& split) {
      return std::ranges::all_of(split.second, [&](const std::string& one) { return matching(one).empty(); });
    });
    if (!splits.empty()) return splits;
  }
  return {std::pair("train", Strings{"**"})};
}

bool DatasetLayout::has(const std::string& split) const {
  return std::ranges::count(splits_, split, &SplitPatterns::value_type::first) > 0;
}

Strings DatasetLayout::files_of(const std::string& split, const std::string& key) const {
  const auto found = std::ranges::find(splits_, split, &SplitPatterns::value_type::first);
  if (found == splits_.end()) {
    Strings names;
    for (const auto& [name, patterns] : splits_) names.push_back(name);
    throw InputError("{} has no split {:?}; set {} to one of {}", options_.name, split, key,
                     some_of(names, 30));
  }
  Strings files;
  std::set<std::string> seen;
  for (const std::string& pattern : found->second) {
    const Strings more = matching(pattern);
    if (more.empty() && pattern.find_first_of("*?[") == std::string::npos)
      throw InputError("the card of {} names the file {}, which it lacks", options_.name, pattern);
    // A card may repeat a file on purpose. A name such as dev_val.csv fits two keywords by chance.
    for (const std::string& file : more) {
      if (seen.insert(file).second || !subset_.data_files.empty()) files.push_back(file);
    }
  }
  files = keep_one_format(std::move(files), split);
  if (options_.may_lack_files) check_shards(files, options_.name);
  return files;
}

Strings DatasetLayout::keep_one_format(Strings files, const std::string& split) const {
  const auto count = [&](const DataFormat& format) {
    return std::ranges::count_if(
        files, [&](const std::string& file) { return has_format(file, format.extensions); });
  };
  const DataFormat& format = *std::ranges::max_element(kDataFormats, {}, count);
  if (count(format) == 0) {
    throw InputError("the {} split of {} has no Parquet, JSON, CSV or text file{}", split, options_.name,
                     files.empty() ? "" : ", only " + some_of(files));
  }
  std::erase_if(files, [&](const std::string& file) { return !has_format(file, format.extensions); });
  for (const std::string& file : files) {
    if (format.is_readable && !has_format(file, "zst zstd bz2 xz lz4 zip tar")) continue;
    throw InputError("the {} split of {} is in files such as {}, which cannot be read; {}", split,
                     options_.name, file, kOwnFiles);
  }
  return files;
}

}  // namespace shardrun::hub
