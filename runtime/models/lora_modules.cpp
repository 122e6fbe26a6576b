#include "runtime/models/lora_modules.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <string_view>

namespace shardrun::models {

std::optional<std::string> adapted_module(const std::string& parameter) {
  for (const std::string_view ending :
       {kLinearFactors.a, kLinearFactors.b, kEmbeddingFactors.a, kEmbeddingFactors.b}) {
    if (parameter.ends_with(ending)) return parameter.substr(0, parameter.size() - ending.size());
  }
  return std::nullopt;
}

std::string parent_of(const std::string& name) {
  const std::size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

bool ends_in(const std::string& name, const std::string& ending) {
  return ('.' + name).ends_with('.' + ending);
}

bool is_within(const std::string& module, const std::vector<std::string>& endings) {
  const std::string dotted = '.' + module + '.';
  return std::ranges::any_of(endings, [&](const std::string& ending) {
    return dotted.find('.' + ending + '.') != std::string::npos;
  });
}

bool has_target_pattern(const config::LoraConfig& lora) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.'; };
  return lora.target_modules.size() == 1 && !std::ranges::all_of(lora.target_modules[0], is_plain);
}

std::vector<std::string> saved_modules(const config::LoraConfig& lora, config::Task task) {
  using enum config::Task;
  std::vector<std::string> names = lora.modules_to_save;
  if (task == kCausalLm || task == kMaskedLm || task == kSeq2Seq) return names;
  for (const char* head : {"classifier", "score"}) {
    if (std::ranges::count(names, head) == 0) names.emplace_back(head);
  }
  return names;
}

double scale_of(const config::LoraConfig& lora) {
  const auto rank = static_cast<double>(lora.rank);
  return lora.alpha / (lora.rank_stabilized ? std::sqrt(rank) : rank);
}

}  // namespace shardrun::models
