#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "runtime/config/keys.h"
#include "runtime/config/settings.h"

namespace shardrun::config {

/// Where values are written.
struct Place {
  Origin origin = Origin::kFlag;
  /// As messages name it; empty for flags.
  std::string file;
  /// Relative paths start here.
  std::filesystem::path folder;
  /// The part of a key's dotted name that the file does not spell out.
  std::string prefix;

  /// "--seed", or "fp16.enabled in ds.json".
  std::string source(const std::string& name) const;
};

/// A key that only holds a remark, as people write them in strict JSON.
bool is_comment(const std::string& key);

/// Checks values against the key table, follows the files that they name, and flattens it all. It goes on
/// past a problem, so that one message can name them all.
class Reader {
 public:
  /// `block` is empty or ends in a dot. Null for an unknown key, which is a problem.
  const Key* find(const std::string& block, const std::string& member, const Place& place);
  /// `name` is a known key, as written. False if its value is refused.
  bool read(const std::string& name, const nlohmann::json& value, const Place& place);
  /// Takes an InputError that the step throws for a problem, and then returns false.
  bool attempt(const std::function<void()>& step);
  /// All the problems so far, as one message; empty if there were none.
  std::string problems() const;
  /// The object in a settings file. Throws InputError.
  nlohmann::json read_file(const std::filesystem::path& path, bool yaml);

  /// The settings files that were read.
  const std::vector<std::filesystem::path>& files() const { return files_; }
  const Entries& entries() const { return entries_; }
  /// The harmless keys that were met, in short form.
  const std::vector<std::string>& ignored() const { return ignored_; }
  /// Where the Accelerate settings were read, if there were any.
  const std::filesystem::path& accelerate_folder() const { return accelerate_folder_; }

 private:
  void complain(const std::function<std::string()>& problem);
  void read_value(const Key& key, const nlohmann::json& value, const std::string& source, const Place& place);
  void read_document(const Key& key, const nlohmann::json& value, const Place& place);
  void read_block(const Key& key, const nlohmann::json& value, const Place& place);
  void store(const std::string& name, Entry entry);
  void ignore(const std::string& name);

  Entries entries_;
  /// Only the first ones have their text kept.
  std::size_t problem_count_ = 0;
  std::vector<std::string> problems_;
  std::vector<std::filesystem::path> files_;
  std::vector<std::string> ignored_;
  std::filesystem::path accelerate_folder_;
};

}  // namespace shardrun::config
