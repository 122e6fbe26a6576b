#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include <gtest/gtest.h>

#include "runtime/base/error.h"
#include "runtime/config/keys.h"
#include "runtime/config/resolve.h"
#include "tests/support/temp_folder.h"

namespace shardrun::config {

/// A folder with a job file that needs nothing more. Flags are written as one text, divided by spaces.
class JobFixture : public testing::Test {
 protected:
  JobFixture() {
    folder_.write("rows.txt", "text");
    write_job("");
  }

  void write_job(const std::string& members) {
    folder_.write("job.json", "{model_name_or_path: 'gpt2', train_file: 'rows.txt', output_dir: 'out',\n" +
                                  members + "}");
  }

  JobSource source(std::string_view flags) const {
    std::vector<std::string> arguments = split(flags);
    arguments.insert(arguments.begin(), path("job.json"));
    return read_job(arguments);
  }

  Job job(std::string_view flags = "") const { return resolve(source(flags), facts_); }

  std::string path(const std::string& name) const { return folder_.path() / name; }

  testing::AssertionResult refused(std::string_view flags,
                                   std::initializer_list<std::string_view> words) const {
    try {
      job(flags);
    } catch (const InputError& error) {
      return mentions({error.what()}, words);
    }
    return testing::AssertionFailure() << "it was accepted";
  }

  /// Whether one of the lines has all the words.
  static testing::AssertionResult mentions(const std::vector<std::string>& lines,
                                           std::initializer_list<std::string_view> words) {
    for (const std::string& line : lines) {
      if (std::ranges::all_of(words,
                              [&](std::string_view word) { return line.find(word) != std::string::npos; })) {
        return testing::AssertionSuccess();
      }
    }
    return testing::AssertionFailure() << testing::PrintToString(lines);
  }

  static Setting setting(const Job& job, const std::string& key) {
    const auto found = std::ranges::find(job.settings, key, &Setting::key);
    return found == job.settings.end() ? Setting{.value = "(missing)"} : *found;
  }

  test::TempFolder folder_;
  Facts facts_{.world_size = 2};
};

}  // namespace shardrun::config
