#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardrun::config {

enum class Pooling { kMean, kCls };

/// Whose code computes the model. kAuto is the built-in model if there is one.
enum class Implementation { kAuto, kBuiltIn, kTransformers };

/// As PEFT's LoraConfig.
struct LoraConfig {
  std::int64_t rank = 16;
  double alpha = 32;
  double dropout = 0.05;
  bool rank_stabilized = false;
  /// The ends of modules' names, or "all-linear". Empty: PEFT's choice for the model's type.
  std::vector<std::string> target_modules;
  /// Modules that train whole, beside the task's head.
  std::vector<std::string> modules_to_save;
};

struct ModelConfig {
  /// An absolute path, or a hub id.
  std::string name_or_path;
  /// Empty: the model's own.
  std::string config_name;
  std::string tokenizer_name;
  std::string revision = "main";
  std::string cache_dir;
  /// As in run_clm.py: "n_layer=2,resid_pdrop=0".
  std::string config_overrides;
  bool ignore_mismatched_sizes = false;
  bool trust_remote_code = false;
  bool gradient_checkpointing = false;
  /// Patterns of parameters' names.
  std::vector<std::string> freeze_parameters;
  /// For the head of an ONNX graph that ends in hidden states.
  std::optional<Pooling> pooling;
  Implementation implementation = Implementation::kAuto;
  /// For a model that is not built in. Empty: its default.
  std::string attn_implementation;
  /// The weight of the routers' load-balancing loss. Unset: as config.json says.
  std::optional<double> router_aux_loss_coef;
  /// Set if only an adapter trains.
  std::optional<LoraConfig> lora;
};

}  // namespace shardrun::config
