// The fuzzer's targets on damaged copies of their seeds. The damage is the same in every run.

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>

#include <gtest/gtest.h>

#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/data/random.h"
#include "tests/fuzz/targets.h"

namespace shardrun::fuzz {
namespace {

constexpr int kCopiesOfASeed = 400;

void damage(std::string& bytes, data::Random& random) {
  constexpr auto kOddities = std::to_array<std::string_view>(
      {"\"", "\\", "\n", "\r", "\t", ",", "[", "]", "{", "}", "-1", "0", "1e999", "4294967296",
       "9223372036854775807", "null", "\xff\xff\xff\x7f", "\xc3", "\xef\xbb\xbf"});
  const auto position = [&] { return static_cast<std::size_t>(random.below(std::ssize(bytes) + 1)); };
  const std::size_t at = position();
  const std::size_t length = 1 + random.below(8);
  const std::string_view oddity = kOddities[random.below(kOddities.size())];
  switch (random.below(6)) {
    case 0:
      bytes.replace(at, 1, 1, static_cast<char>(random.below(256)));
      break;
    case 1:
      bytes.replace(at, oddity.size(), oddity);
      break;
    case 2:
      bytes.insert(at, oddity);
      break;
    case 3:
      bytes.insert(at, bytes.substr(position(), 4 * length));
      break;
    case 4:
      bytes.erase(at, length);
      break;
    default:
      bytes.resize(at);
  }
}

class Parser : public testing::TestWithParam<std::string> {};

TEST_P(Parser, ReadsOrRefusesDamagedInput) {
  const Target& target = targets().at(GetParam());
  const std::filesystem::directory_iterator folder("tests/fuzz/seeds/" + GetParam());
  int refused = 0;
  for (const std::filesystem::path& file : std::set<std::filesystem::path>(begin(folder), end(folder))) {
    const std::string seed = read_file(file);
    ASSERT_NO_THROW(target(seed)) << file;
    for (int copy = 0; copy < kCopiesOfASeed; ++copy) {
      data::Random random(derive_seed(0, file.string(), copy));
      std::string bytes = seed;
      for (std::int64_t count = random.below(3); count >= 0; --count) damage(bytes, random);
      try {
        target(bytes);
      } catch (const InputError&) {
        ++refused;
      } catch (const std::exception& error) {
        FAIL() << error.what() << ", for " << testing::PrintToString(bytes);
      }
    }
  }
  EXPECT_GT(refused, 0);
}

std::vector<std::string> names() {
  std::vector<std::string> result;
  for (const auto& entry : targets()) result.push_back(entry.first);
  return result;
}

INSTANTIATE_TEST_SUITE_P(Every, Parser, testing::ValuesIn(names()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace shardrun::fuzz
