#pragma once

#include <string>

namespace shardrun::config {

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
  bool gradient_checkpointing = false;
};

}  // namespace shardrun::config
