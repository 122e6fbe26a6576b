#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/config/model_config.h"
#include "runtime/config/task.h"

// PEFT's rules for the names of an adapter's modules and parameters.

namespace shardrun::models {

/// What follows a module's name in the names of the two matrices whose product adapts it.
struct FactorNames {
  const char* a;
  const char* b;
};
inline constexpr FactorNames kLinearFactors{".lora_A.weight", ".lora_B.weight"};
inline constexpr FactorNames kEmbeddingFactors{".lora_embedding_A", ".lora_embedding_B"};

/// The module that a parameter adapts; unset if the parameter is no factor.
std::optional<std::string> adapted_module(const std::string& parameter);

/// A name without its last part, which is empty at the top of the model.
std::string parent_of(const std::string& name);

/// Whether `name` is `ending`, or ends in a dot and `ending`.
bool ends_in(const std::string& name, const std::string& ending);

/// Whether the module is one that some of `endings` names, or lies inside one.
bool is_within(const std::string& module, const std::vector<std::string>& endings);

/// Whether lora_target_modules is all-linear or a regular expression, and no list of names.
bool has_target_pattern(const config::LoraConfig& lora);

/// lora_modules_to_save, and the names that PEFT adds for the task's head.
std::vector<std::string> saved_modules(const config::LoraConfig& lora, config::Task task);

/// Multiplies the product of the factors.
double scale_of(const config::LoraConfig& lora);

}  // namespace shardrun::models
