#include "runtime/base/checkpoint_folders.h"

#include "runtime/base/error.h"
#include "runtime/base/numbers.h"

namespace shardrun {

namespace fs = std::filesystem;

std::string checkpoint_name(std::int64_t step) { return "checkpoint-" + std::to_string(step); }

std::vector<std::string> names_in(const fs::path& folder) {
  std::error_code failure;
  std::vector<std::string> names;
  for (fs::directory_iterator entry(folder, failure), end; !failure && entry != end;
       entry.increment(failure)) {
    names.push_back(entry->path().filename());
  }
  if (failure && failure != std::errc::no_such_file_or_directory && failure != std::errc::not_a_directory) {
    throw InputError("cannot list {}: {}", folder.string(), failure.message());
  }
  return names;
}

std::map<std::int64_t, fs::path> checkpoints_in(const fs::path& folder) {
  std::map<std::int64_t, fs::path> paths;
  for (const std::string& name : names_in(folder)) {
    const auto step = to_number<std::int64_t>(name.substr(name.rfind('-') + 1));
    if (step && name == checkpoint_name(*step)) paths.emplace(*step, folder / name);
  }
  return paths;
}

}  // namespace shardrun
