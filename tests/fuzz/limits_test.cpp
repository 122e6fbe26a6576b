// Each reader refuses input past its limits, with little memory. docs/data.md states them.

#include <filesystem>
#include <fstream>

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <unistd.h>

#include "runtime/base/files.h"
#include "runtime/base/input_limits.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/onnx/file/reader.h"
#include "runtime/onnx/file/schema.h"
#include "runtime/onnx/file/wire.h"
#include "tests/fuzz/targets.h"
#include "tests/support/temp_folder.h"

namespace shardrun::fuzz {
namespace {

namespace fs = std::filesystem;
namespace schema = onnx::schema;
using onnx::bytes_field;
using onnx::integer_field;

std::string repeated(std::string_view text, std::size_t times) {
  std::string result(text);
  while (result.size() < text.size() * times) result += result;
  result.resize(text.size() * times);
  return result;
}

class Limits : public testing::Test {
 protected:
  /// The message, with 200 MB more memory than the process has now.
  static std::string refusal(const std::function<void()>& read) {
    rlimit before{};
    ::getrlimit(RLIMIT_DATA, &before);
#ifndef __SANITIZE_ADDRESS__
    rlim_t data_pages = 0;
    std::ifstream statm("/proc/self/statm");
    for (int column = 0; column < 6; ++column) statm >> data_pages;
    const rlimit tight{data_pages * ::getpagesize() + 200'000'000, before.rlim_max};
    ::setrlimit(RLIMIT_DATA, &tight);
#endif
    std::string message = "it was read";
    try {
      read();
    } catch (const std::exception& error) {
      message = error.what();
    }
    ::setrlimit(RLIMIT_DATA, &before);
    return message;
  }

  static void expect_refusal(const std::string& target, const std::string& bytes, const std::string& cause) {
    EXPECT_THAT(refusal([&] { targets().at(target)(bytes); }), testing::HasSubstr(cause));
  }

  /// It takes no room on the disk.
  fs::path huge(const std::string& name) const {
    fs::path file = folder_.write(name, "{");
    fs::resize_file(file, std::uintmax_t{3} << 30);
    return file;
  }

  const std::string deep_ = R"({"a":)" + std::string(1'000'000, '[');
  test::TempFolder folder_;
};

std::string wide_json() { return R"({"a":[)" + repeated("{},", kMaxJsonValues / 2) + "{}]}"; }

TEST_F(Limits, OfAModelsJsonFiles) {
  using testing::HasSubstr;
  const auto of = [](const fs::path& file) { return refusal([&] { read_json_file(file); }); };
  EXPECT_THAT(of(huge("config.json")), HasSubstr("config.json is larger than 128 MiB"));
  EXPECT_THAT(of(folder_.write("a", deep_)), HasSubstr("nested more than 100 deep"));
  EXPECT_THAT(of(folder_.write("a", wide_json())), HasSubstr("more than 8388608 values"));
  EXPECT_THAT(of(folder_.path()), HasSubstr("Is a directory"));
  EXPECT_THAT(refusal([] { read_file("/dev/zero", 1 << 20); }), HasSubstr("larger than 1 MiB"));
  const std::string at_the_limit = std::string(100, '[') + R"("[,\"[")" + std::string(100, ']');
  EXPECT_EQ(read_json_file(folder_.write("a", at_the_limit)), at_the_limit);
  huge(checkpoint::kWeightsIndexFile);
  EXPECT_THAT(refusal([&] { checkpoint::ModelWeights{folder_.path()}; }), HasSubstr("larger than 128 MiB"));
}

TEST_F(Limits, OfTokenizers) {
  expect_refusal("tokenizer", wide_json(), "more than 8388608 values");
  expect_refusal("word_list", repeated("a\n", kMaxJsonValues + 1), "more than 8388608 lines");
}

TEST_F(Limits, OfSafetensors) {
  const auto file = [](std::uint64_t length, const std::string& header) {
    return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
  };
  expect_refusal("safetensors", file(100'000'001, "{}"), "at most 100000000 bytes");
  expect_refusal("safetensors", file(deep_.size(), deep_), "nested more than 100 deep");
  const std::string wide = wide_json();
  expect_refusal("safetensors", file(wide.size(), wide), "more than 8388608 values");
}

TEST_F(Limits, OfPickles) {
  const std::string protocol = "\x80\x02";
  expect_refusal("torch", protocol + repeated("N", 1 << 22), "1048576 objects");
  expect_refusal("torch", protocol + "N" + repeated("\x94", 1 << 22), "1048576 objects");
  expect_refusal("torch", protocol + repeated(protocol, 1 << 22), "4194304 operations");
  expect_refusal("torch", protocol + "X\xff\xff\xff\x7f", "67108864 bytes");
}

TEST_F(Limits, OfManifests) {
  huge(checkpoint::kManifestFile);
  EXPECT_THAT(refusal([&] { checkpoint::read_manifest(folder_.path()); }),
              testing::HasSubstr("larger than 2048 MiB"));
  expect_refusal("manifest", deep_.substr(1), "nested more than 100 deep");
  const auto with = [](std::string_view old, std::string_view changed) {
    std::string text = read_file("tests/fuzz/seeds/manifest/two_shards");
    return text.replace(text.find(old), old.size(), changed);
  };
  expect_refusal("manifest", with(R"("step": 7)", R"("step": 1e300)"), "1e+300 where a count belongs");
  expect_refusal("manifest", with("0,17]", "0,-17]"), "-17 where a count belongs");
  expect_refusal("manifest", with("[7,5]", "[4294967296,4294967296]"), "an impossible shape");
}

std::string model_of(const std::string& graph) {
  return bytes_field(schema::model::kOpset, integer_field(schema::opset::kVersion, 17)) +
         bytes_field(schema::model::kGraph, graph + bytes_field(schema::graph::kOutput, ""));
}

TEST_F(Limits, OfAGraphsFile) {
  using namespace schema;
  EXPECT_THAT(refusal([&] { onnx::read_document(huge("model.onnx")); }),
              testing::HasSubstr("larger than 2 GiB"));
  expect_refusal("onnx", model_of(repeated(bytes_field(graph::kNode, ""), 2'000'001)),
                 "more than 2000000 nodes");
  const std::string zeros(1 << 25, '\0');
  expect_refusal("onnx", model_of(bytes_field(graph::kInitializer, bytes_field(tensor::kShape, zeros))),
                 "more than 16777216 fields");
  const std::string scalar = integer_field(tensor::kType, static_cast<int>(onnx::DataType::kInt64));
  expect_refusal("onnx",
                 model_of(bytes_field(graph::kInitializer, scalar + bytes_field(tensor::kInt64s, zeros))),
                 "where its shape [] in int64 takes 8");
  std::string nested;
  for (int depth = 0; depth < 33; ++depth) {
    nested = bytes_field(graph::kNode, bytes_field(node::kAttribute, bytes_field(attribute::kGraph, nested)));
  }
  expect_refusal("onnx", model_of(nested), "nested more than 32 deep");
}

TEST_F(Limits, OfAGraphsFunctions) {
  using namespace schema;
  const auto call = [](int callee) { return bytes_field(node::kOperator, std::to_string(callee)); };
  const auto defined = [&](int name, int callee, int times) {
    return bytes_field(model::kFunction, bytes_field(function::kName, std::to_string(name)) +
                                             repeated(bytes_field(function::kNode, call(callee)), times));
  };
  std::string file = model_of(bytes_field(graph::kNode, call(0)));
  expect_refusal("onnx", file + defined(0, 0, 1), "call each other without end");
  for (int name = 0; name < 40; ++name) file += defined(name, name + 1, 2);
  expect_refusal("onnx", file, "more than 2000000 nodes");
}

TEST_F(Limits, OfSettings) {
  expect_refusal("accelerate", "a: " + std::string(10'000, '['), "nested more than");
  std::string laughs = "a0: &a0 [x, x]\n";
  for (int i = 1; i < 30; ++i) laughs += fmt::format("a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
  expect_refusal("accelerate", laughs, "expands to more than 1 MiB");
  expect_refusal("accelerate", "{a: 1}\n,", "line 2: this is not valid YAML");
}

TEST_F(Limits, OfHosts) {
  expect_refusal("host_list", "a[0-9999]b[0-9999]c[0-9999]", "65536");
  std::string hosts;
  for (int host = 0; host < 50'000; ++host) hosts += fmt::format("\nh{} slots=4096", host);
  expect_refusal("hostfile", hosts, "at most 1048576 slots");
}

}  // namespace
}  // namespace shardrun::fuzz
