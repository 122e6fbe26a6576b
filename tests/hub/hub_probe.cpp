// For the Python tests: hub_probe ID REVISION [--weights] [FILE]...
// Prints each note and report of progress, and then the folder. With --has, only which of the files exist.
// hub_probe --dataset FOLDER SUBSET SPLIT prints the files of a data set's split.

#include <cstdio>

#include "runtime/base/error.h"
#include "runtime/hub/dataset_layout.h"
#include "runtime/hub/hub.h"

namespace {

void print_split(const std::string& folder, const std::string& subset, const std::string& split) {
  namespace hub = shardrun::hub;
  const auto repository = hub::open({.name_or_path = folder, .kind = hub::Kind::kDataset},
                                    shardrun::ignore_progress, [](const std::string& /*line*/) {});
  const hub::DatasetLayout layout(
      {.name = folder, .folder = folder, .files = repository->list_all().files, .subset = subset});
  for (const std::string& file : layout.files_of(split, "SPLIT")) fmt::print("{}\n", file);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 1;
  shardrun::hub::Request request{
      .name_or_path = argv[1], .revision = argv[2], .files = {argv + 3, argv + argc}};
  request.weights = std::erase(request.files, "--weights") > 0;
  const auto report = [](std::string_view what, std::int64_t done, std::int64_t total) {
    fmt::print("{} {} {}\n", what, done, total);
    std::fflush(stdout);
  };
  const auto notify = [](const std::string& line) { fmt::print("{}\n", line); };
  try {
    if (request.name_or_path == "--dataset") {
      print_split(argv[2], request.files.at(0), request.files.at(1));
    } else if (std::erase(request.files, "--has") > 0) {
      const auto repository = shardrun::hub::open(request, shardrun::ignore_progress, notify);
      for (const std::string& name : request.files) fmt::print("{}\n", repository->has(name));
    } else {
      fmt::print("{}\n", shardrun::hub::fetch(request, report, notify).string());
    }
    return 0;
  } catch (const shardrun::InputError& error) {
    std::fflush(stdout);
    fmt::print(stderr, "{}\n", error.what());
    return 2;
  }
}
