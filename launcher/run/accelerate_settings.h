#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

/// The settings of `accelerate launch`. Each is a key of its configuration file, and a flag of the same name.
namespace shardrun::launcher {

struct AccelerateKey {
  std::string name;
  /// The mapping of the file that holds it; empty for the top level.
  std::string block;
  /// The words that it may be, divided by spaces. BOOLEAN, COUNT and NUMBER stand for any such value. A
  /// SWITCH is a BOOLEAN whose flag takes no value. If this is empty, any text will do.
  std::string values;
  /// The variable through which it reaches the program, if one does.
  std::string variable;
  /// What that variable holds if the key is not given. If empty, the variable is not set.
  std::string fallback;

  bool is_only_in_files() const {
    return name == "distributed_type" || name == "compute_environment" || name == "use_cpu";
  }
};

const std::vector<AccelerateKey>& accelerate_keys();

/// Returns null if there is none of that name.
const AccelerateKey* find_accelerate_key(const std::string& name);

/// Returns the value as Accelerate spells it. `source` is for messages. Throws InputError.
std::string checked_value(const AccelerateKey& key, const std::string& value, std::string_view source);

/// The checked values of a YAML or JSON file, by their keys' names. Keys in a block that Accelerate would
/// pass over are added to `ignored`. Throws InputError.
std::map<std::string, std::string> read_accelerate_file(const std::filesystem::path& path,
                                                        std::vector<std::string>& ignored);

}  // namespace shardrun::launcher
