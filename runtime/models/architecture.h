#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/config/task.h"
#include "runtime/models/blocks.h"
#include "runtime/models/settings.h"

namespace shardrun::models {

struct Traits {
  std::int64_t hidden_size = 0;
  /// 0 for no limit.
  std::int64_t max_positions = 0;
  /// 0 when the model takes no token types.
  std::int64_t type_vocab_size = 0;
  /// Whether a token sees only those before it. That decides which kind of language model it can be.
  bool causal = false;
  /// Unless it is 0, the model takes vectors of this many numbers in place of tokens.
  std::int64_t features = 0;
  /// As in data::ModelFacts.
  bool positions_after_padding = false;
  bool types_are_words = false;
};

struct Head {
  config::Task task{};
  /// The number of classes; 1 for regression.
  std::int64_t outputs = 0;

  bool predicts_tokens() const { return task == config::Task::kCausalLm || task == config::Task::kMaskedLm; }
};

/// One model_type of transformers.
struct Architecture {
  std::string model_type;
  std::string base_prefix;
  /// A JSON object: the value of each field that a config.json may leave out.
  std::string defaults;
  /// From a field's other name to its own.
  std::map<std::string, std::string> aliases;
  /// Its classes in transformers; empty where it has none.
  std::string classifier_class;
  std::string masked_lm_class;
  std::string causal_lm_class;
  /// The field of config.json that makes the model causal, if there is one.
  std::string causal_switch;
  /// The modules that get a LoRA adapter if the job names none.
  std::vector<std::string> lora_targets;

  Traits (*traits)(const Settings& settings);
  /// The blocks from a batch to its logits: a row for each labelled token, or for each row of the batch.
  BlockPtr (*assemble)(const Settings& settings, const Head& head, Blueprint& blueprint);
};

/// A model's blocks and parameters, before any tensor is made.
struct Assembly {
  const Architecture* architecture = nullptr;
  Blueprint blueprint;
  BlockPtr blocks;
};

/// Assembles the model of a config.json that for_task() gave.
Assembly assemble(const std::string& config_json, config::Task task,
                  const std::optional<config::LoraConfig>& lora);

/// All of them, by model_type. To add one, write a file in architectures/ and name it in CMakeLists.txt.
const std::vector<Architecture>& architectures();

}  // namespace shardrun::models
