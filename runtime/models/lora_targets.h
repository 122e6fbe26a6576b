#pragma once

#include <functional>
#include <string>
#include <vector>

#include "runtime/config/model_config.h"
#include "runtime/config/task.h"

namespace shardrun::models {

/// The layers that can take an adapter. An output layer gives the logits of words.
enum class Layer { kLinear, kOutput, kEmbedding };

/// Which modules of a built-in model get an adapter, and which train whole. It throws InputError.
class LoraTargets {
 public:
  /// `usual` are the targets of a job that names none.
  LoraTargets(config::LoraConfig lora, config::Task task, const std::vector<std::string>& usual);

  const config::LoraConfig& config() const { return lora_; }
  bool saves(const std::string& module) const;
  bool adapts(const std::string& module, Layer layer) const;

  /// Given the names of all of a model's parameters, throws unless there is an adapter, and on every target.
  void check(const std::vector<std::string>& parameters) const;

 private:
  config::LoraConfig lora_;
  std::vector<std::string> saved_;
  bool all_linear_ = false;
  std::function<bool(const std::string& module)> is_named_;
};

}  // namespace shardrun::models
