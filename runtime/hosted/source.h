#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/config/model_config.h"
#include "runtime/hosted/model.h"
#include "runtime/models/description.h"

namespace shardrun::hosted {

/// A model's configuration as transformers reads it; see Note [Hosted models]. All its methods throw
/// InputError.
class Source {
 public:
  struct Options {
    std::filesystem::path config_file;
    /// Why no built-in model is used.
    std::string reason;
    /// That of a model on the hub.
    std::string commit;
  };

  Source(const config::ModelConfig& model, const Options& options);

  /// Checks that the model can do the task, if one is given.
  models::Description description(std::optional<config::Task> task) const;
  /// As models::for_task(). The calls below come after it.
  models::Description fit(config::Task task, const std::vector<std::string>& label_names,
                          std::int64_t vocab_size);

  /// It allocates no weights, but which are tied depends on the files in `weights.folder`.
  std::unique_ptr<Model> build(const models::BuildOptions& options, const models::WeightOptions& weights,
                               std::int64_t packed_tokens) const;

  /// Whether a token sees only those before it, so that a classifier reads a row's last one.
  bool is_decoder() const { return is_decoder_; }
  /// Whether its classifier reads a batch's last column, and so needs the padding on the left.
  bool reads_last_column() const { return reads_last_column_; }
  /// What else the export needs: a processor's settings, and the model's own code under trust_remote_code.
  const std::map<std::string, std::string>& files() const { return files_; }

 private:
  int object_ = 0;
  models::Description stored_;
  bool is_decoder_ = false;
  bool reads_last_column_ = false;
  std::map<std::string, std::string> files_;
};

}  // namespace shardrun::hosted
