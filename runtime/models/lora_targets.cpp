#include "runtime/models/lora_targets.h"

#include <algorithm>
#include <regex>
#include <set>
#include <utility>

#include <fmt/ranges.h>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/models/lora_modules.h"

namespace shardrun::models {
namespace {

std::regex compiled_pattern(const std::string& pattern) try {
  return std::regex(pattern);
} catch (const std::regex_error&) {
  throw InputError(
      "lora_target_modules is {:?}, which is neither a module's name nor a regular expression in "
      "ECMAScript's "
      "syntax",
      pattern);
}

}  // namespace

LoraTargets::LoraTargets(config::LoraConfig lora, config::Task task, const std::vector<std::string>& usual)
    : lora_(std::move(lora)), saved_(saved_modules(lora_, task)) {
  std::vector<std::string>& targets = lora_.target_modules;
  if (targets.empty()) targets = usual;
  if (targets.empty()) throw InputError("this model has no usual targets for LoRA; set lora_target_modules");
  all_linear_ = targets.size() == 1 && lower_case(targets[0]) == "all-linear";
  if (has_target_pattern(lora_)) {
    is_named_ = [pattern = compiled_pattern(targets[0])](const std::string& module) {
      return std::regex_match(module, pattern);
    };
  } else {
    is_named_ = [targets](const std::string& module) {
      return std::ranges::any_of(targets, std::bind_front(ends_in, module));
    };
  }
}

bool LoraTargets::saves(const std::string& module) const { return is_within(module, saved_); }

bool LoraTargets::adapts(const std::string& module, Layer layer) const {
  return !saves(module) && (all_linear_ ? layer == Layer::kLinear : is_named_(module));
}

void LoraTargets::check(const std::vector<std::string>& parameters) const {
  std::set<std::string> adapted;
  std::set<std::string> modules;
  std::set<std::string> endings;
  for (const std::string& name : parameters) {
    if (const auto module = adapted_module(name)) {
      adapted.insert(*module);
      continue;
    }
    const std::string owner = parent_of(name);
    endings.insert(owner.substr(owner.rfind('.') + 1));
    for (std::string module = owner; !module.empty(); module = parent_of(module)) modules.insert(module);
  }
  for (const std::string& module : modules) {
    if (!is_named_(module) || saves(module) || adapted.contains(module)) continue;
    throw InputError(
        "lora_target_modules matches {}, which is no linear layer or embedding; name those, or train it "
        "whole "
        "with lora_modules_to_save",
        module);
  }
  if (!adapted.empty()) return;
  throw InputError(
      "lora_target_modules is {}, which matches no module that does not train whole. Use all-linear, or the "
      "ends of modules' names, which in this model are {}",
      fmt::join(lora_.target_modules, ", "), fmt::join(endings, ", "));
}

}  // namespace shardrun::models
