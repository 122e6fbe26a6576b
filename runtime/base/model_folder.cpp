#include "runtime/base/model_folder.h"

#include <algorithm>
#include <array>

#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/input_limits.h"

namespace shardrun {
namespace {

constexpr std::array kWeightsPatterns{"model.safetensors",
                                      "model-*-of-*.safetensors",
                                      "model.safetensors.index.json",
                                      "pytorch_model.bin",
                                      "pytorch_model-*-of-*.bin",
                                      "pytorch_model.bin.index.json",
                                      "consolidated*.safetensors",
                                      "tf_model*.h5",
                                      "tf_model.h5.index.json",
                                      "flax_model*.msgpack",
                                      "flax_model.msgpack.index.json",
                                      "adapter_model.safetensors",
                                      "adapter_model.bin",
                                      "model.onnx",
                                      "model.onnx[._]data"};

constexpr std::array kOtherPatterns{"config.json",
                                    "generation_config.json",
                                    "adapter_config.json",
                                    "adapter_base_config.json",
                                    "tekken.json",
                                    "chat_template.json",
                                    "*/*.jinja"};

bool matches_any(const auto& patterns, const std::string& name) {
  return std::ranges::any_of(
      patterns, [&](const char* pattern) { return ::fnmatch(pattern, name.c_str(), FNM_PATHNAME) == 0; });
}

}  // namespace

bool is_weights_name(const std::string& name) { return matches_any(kWeightsPatterns, name); }

std::vector<std::string> model_files_in(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  for (const std::filesystem::path below : {"", kChatTemplateFolder}) {
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(folder / below, ignored)) {
      const std::string name = below / entry.path().filename();
      const bool is_named_so = is_weights_name(name) || matches_any(kTokenizerFiles, name) ||
                               matches_any(kVocabularyFiles, name) || matches_any(kOtherPatterns, name);
      if (is_named_so && entry.is_regular_file(ignored)) names.push_back(name);
    }
  }
  std::ranges::sort(names);
  return names;
}

std::map<std::string, std::string> read_weight_map(const std::filesystem::path& index) try {
  std::map<std::string, std::string> files = nlohmann::json::parse(read_json_file(index)).at("weight_map");
  if (files.empty()) throw InputError("{} lists no tensors in its weight_map", index.string());
  return files;
} catch (const nlohmann::json::exception& error) {
  throw InputError("{} has no weight_map from tensor names to files ({})", index.string(), error.what());
}

}  // namespace shardrun
