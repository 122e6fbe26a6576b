#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/hosted/python_call.h"
#include "runtime/models/pretrained.h"

namespace shardrun::hosted {

/// A model that transformers computes; see Note [Hosted models]. Source::build() makes it.
class Model final : public models::Model {
 public:
  /// `packed_tokens` is the most that a training batch of packed rows holds, or 0 without packing.
  Model(const nlohmann::json& built, const Tensors& tensors, const models::BuildOptions& options,
        std::int64_t packed_tokens);

  const std::vector<models::Parameter>& parameters() const override { return parameters_; }
  std::string base_prefix() const override { return base_prefix_; }
  /// It gives no logits for the tasks that predict words.
  models::Output forward(const data::Batch& batch, bool training) override;
  std::vector<std::vector<std::int64_t>> generate(const data::Batch& batch,
                                                  const models::Generation& options) override;
  std::int64_t activation_bytes(std::int64_t rows, std::int64_t length, bool training) const override;
  models::Arithmetic arithmetic(std::int64_t length) const override;

  /// After activation_bytes(): why its figure is that of a usual transformer. Empty if it is the model's own.
  const std::string& trace_failure() const { return trace_failure_; }

  /// Once the model has its weights: a forward pass that finds whether split() would change its loss, and
  /// whether the logits of the labelled tokens can be computed alone. Until then it does neither.
  void probe(const Notify& notify);
  /// Batches whose losses add up to this one's, each for a pass of its own. Packed rows are very uneven, and
  /// transformers computes padding like any token, so they are grouped by length.
  std::vector<data::Batch> split(data::Batch batch) const;

  /// As models::initial_weights().
  StateReader initial_weights(const models::WeightOptions& options, const Notify& notify) const;
  /// As models::stored_names(). The list is empty for a constant, and for a parameter that is stored in
  /// another layout.
  models::StoredNames stored_names() const;

  /// PEFT adapts fused experts and their routers as parameters, not as modules. If it has done so, this has
  /// the fields of adapter_config.json under "config", and by parameter the "edits" of the export's plan.
  nlohmann::json adapted_parameters() const;

  /// The tensors of the state_dict that are no parameters. Each rank has them whole.
  Tensors buffers() const;

 private:
  /// The bytes of a pass, by what they grow with.
  struct Footprint {
    double fixed = 0;
    double per_token = 0;
    double per_token_pair = 0;
    double per_logit_row = 0;
  };

  models::Output run(const data::Batch& batch, bool training);
  Tensors inputs_of(const data::Batch& batch) const;

  int object_;
  models::BuildOptions options_;
  std::int64_t packed_tokens_;
  std::string base_prefix_;
  /// The longest batch whose rows give the same loss in any company.
  std::int64_t separable_length_ = 0;
  std::vector<models::Parameter> parameters_;
  /// By whether it trains. They are measured when they are first needed.
  mutable std::map<bool, Footprint> footprints_;
  mutable std::string trace_failure_;
};

}  // namespace shardrun::hosted
