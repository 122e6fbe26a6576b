#include "runtime/checkpoint/safetensors.h"

#include <array>
#include <bit>
#include <cmath>

#include <fcntl.h>
#include <gmock/gmock.h>

#include "runtime/base/error.h"
#include "tests/support/temp_folder.h"

namespace shardrun::checkpoint {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::string file_with(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string one_float(const std::string& name, float value) {
  return file_with(fmt::format(R"({{"{}":{{"dtype":"F32","shape":[],"data_offsets":[0,4]}}}})", name),
                   std::string(reinterpret_cast<const char*>(&value), sizeof value));
}

std::uint16_t narrow(FloatType type, float value) {
  std::uint16_t bits = 0;
  encode(type, {&value, 1}, std::as_writable_bytes(std::span(&bits, 1)));
  return bits;
}

float widen(FloatType type, std::uint16_t bits) {
  float value = 0;
  decode(type, std::as_bytes(std::span(&bits, 1)), {&value, 1});
  return value;
}

/// Checks every finite value against the format's definition, and the rounding between each and the next.
void check_sixteen_bits(FloatType type, int fraction_bits, int bias) {
  const auto defined = [&](int bits) {
    const int exponent = bits >> fraction_bits;
    const int significand = (bits & ((1 << fraction_bits) - 1)) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
  };
  const int infinity = (2 * bias + 1) << fraction_bits;
  for (int bits = 0; bits < infinity; ++bits) {
    ASSERT_EQ(widen(type, bits), defined(bits));
    ASSERT_EQ(widen(type, bits | 0x8000), -defined(bits));
    ASSERT_EQ(narrow(type, -defined(bits)), bits | 0x8000);
    const auto tie = static_cast<float>((defined(bits) + defined(bits + 1)) / 2);
    ASSERT_EQ(narrow(type, tie), bits + bits % 2);
    ASSERT_EQ(narrow(type, std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(narrow(type, std::nextafter(tie, INFINITY)), bits + 1);
  }
  EXPECT_EQ(widen(type, infinity), INFINITY);
  EXPECT_EQ(narrow(type, INFINITY), infinity);
  EXPECT_TRUE(std::isnan(widen(type, narrow(type, std::bit_cast<float>(0x7fffffffU)))));
}

TEST(FloatTypes, HalfFollowsItsDefinition) { check_sixteen_bits(FloatType::kF16, 10, 15); }
TEST(FloatTypes, BfloatFollowsItsDefinition) { check_sixteen_bits(FloatType::kBf16, 7, 127); }

TEST(Safetensors, WritesAndReadsAnyRangeOfEachType) {
  const test::TempFolder folder;
  std::vector<float> values(600'000);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 251);
  for (const FloatType type : {FloatType::kF32, FloatType::kF16, FloatType::kBf16, FloatType::kF64}) {
    const SafetensorsLayout layout({{"scalar", {}}, {"none", {0, 2}}, {"big", {1000, 600}}}, type);
    const File file(folder.path() / "a.safetensors", O_WRONLY | O_CREAT | O_TRUNC);
    layout.write(file, "big", 7, std::span(values).subspan(7));
    layout.write(file, "big", 0, std::span(values).first(7));
    layout.write(file, "scalar", 0, std::array{3.0F});
    file.write_at(0, std::as_bytes(std::span(layout.header())));
    EXPECT_EQ(file.size(), layout.file_bytes());

    const SafetensorsReader reader(file.path());
    EXPECT_THAT(reader.tensors().at("big").shape, ElementsAre(1000, 600));
    std::vector<float> read(values.size() - 5);
    reader.read("big", 3, read);
    EXPECT_TRUE(std::equal(read.begin(), read.end(), values.begin() + 3));
    EXPECT_THROW(reader.read("big", 6, read), Error);
  }
}

TEST(Safetensors, ListsButDoesNotReadIntegers) {
  const test::TempFolder folder;
  const SafetensorsReader reader(folder.write(
      "a", file_with(R"({"ids":{"dtype":"I64","shape":[1],"data_offsets":[0,8]}})", "12345678")));
  EXPECT_FALSE(reader.tensors().at("ids").readable());
  std::vector<float> out(1);
  EXPECT_THAT([&] { reader.read("ids", 0, out); }, ThrowsMessage<InputError>(HasSubstr("is I64")));
}

TEST(Safetensors, SaysWhatABadFileIs) {
  const auto tensor = [](const std::string& fields) {
    return file_with(R"({"a":{"dtype":"F32",)" + fields + "}}", "1234");
  };
  const std::string whole = one_float("a", 1);
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is empty"},
      {"abc", "does not begin with"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"},
      {"PK\x03\x04 archive/data.pkl", "PyTorch pickle"},
      {"<!DOCTYPE html>", "web page"},
      {whole.substr(0, 20), "cut short"},
      {whole.substr(0, whole.size() - 1), "cut short"},
      {file_with("{\"a\":", ""), "not valid JSON"},
      {file_with(R"({"a":3})", ""), "tensor a has no dtype"},
      {tensor(R"("shape":[-1],"data_offsets":[0,4])"), "no valid shape"},
      {tensor(R"("shape":[1],"data_offsets":[4,0])"), "no valid data_offsets"},
      {tensor(R"("shape":[2],"data_offsets":[0,4])"), "takes 4 bytes"},
      {tensor(R"("shape":[4294967296,4294967296],"data_offsets":[0,0])"), "impossible shape"},
      {tensor(R"("shape":[],"data_offsets":[0,4]},"b":{"dtype":"F16","shape":[],"data_offsets":[2,4])"),
       "share byte"},
  };
  const test::TempFolder folder;
  for (const auto& [content, message] : cases) {
    const auto path = folder.write("bad", content);
    EXPECT_THAT([&] { return SafetensorsReader(path); }, ThrowsMessage<InputError>(HasSubstr(message)));
  }
  EXPECT_THAT([&] { return SafetensorsReader(folder.path()); },
              ThrowsMessage<InputError>(HasSubstr("regular file")));
}

TEST(ModelWeights, FollowsAnIndex) {
  const test::TempFolder folder;
  EXPECT_FALSE(ModelWeights::exist(folder.path()));
  folder.write("one", one_float("a", 1));
  folder.write("two", one_float("b", 2));
  folder.write(kWeightsIndexFile, R"({"weight_map": {"a": "one", "b": "two"}})");
  float value = 0;
  ModelWeights(folder.path()).read("b", 0, {&value, 1});
  EXPECT_EQ(value, 2);

  for (const auto& [index, message] :
       std::map<std::string, std::string>{{R"({"weight_map": {"a": "two"}})", "no such tensor"},
                                          {R"({"weight_map": {"a": "three"}})", "three: No such file"},
                                          {R"({"weight_map": {"a": "../one"}})", "not a file in its folder"},
                                          {R"({"weights": 1})", "no weight_map"}}) {
    folder.write(kWeightsIndexFile, index);
    EXPECT_THAT([&] { return ModelWeights(folder.path()); }, ThrowsMessage<InputError>(HasSubstr(message)));
  }
}

}  // namespace
}  // namespace shardrun::checkpoint
