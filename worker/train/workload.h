#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include <c10/core/Device.h>

#include "proto/worker_types.h"
#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/config/resolve.h"
#include "runtime/data/dataset.h"
#include "runtime/data/sampler.h"
#include "runtime/hosted/source.h"
#include "runtime/models/pretrained.h"
#include "worker/train/adapter.h"
#include "worker/train/model_files.h"

namespace shardrun::onnx {
class TrainableGraph;
}

namespace shardrun::worker {

/// A job with its model and data, all checked. No weights are in memory yet.
struct Workload {
  config::Job job;
  models::Description description;
  /// Null unless the model is an ONNX file.
  std::shared_ptr<onnx::TrainableGraph> graph;
  /// Null unless transformers computes the model.
  std::shared_ptr<hosted::Source> hosted;
  data::Data data;
  /// MNLI's second validation and test rows; otherwise null.
  std::unique_ptr<data::Data> mismatched;
  std::unique_ptr<models::Model> model;
  std::filesystem::path weights_folder;
  std::filesystem::path tokenizer_folder;
  Commits commits;
  /// Unset, and no steps, in a job that only evaluates.
  std::optional<data::Sampler> sampler;
  std::int64_t total_steps = 0;
  /// The vocab_size of the model's files. That of `description` may have grown.
  std::int64_t stored_vocab_size = 0;
  /// Set if the job has one; see Note [Adapters]. `job.model` then names the base.
  std::optional<Adapter> adapter;

  /// A model like `model`, with the job's parameters frozen. Throws InputError.
  std::unique_ptr<models::Model> build_model(c10::Device device, bool gradient_checkpointing) const;
  /// `model`, if it is one of transformers.
  hosted::Model* hosted_model() const;
  /// What checkpoints and exports hold beside the parameters.
  hosted::Tensors buffers() const;
  /// Of the parameters and those buffers.
  std::vector<ParameterShape> shapes() const;
  models::WeightOptions weight_options() const;
  std::int64_t parameter_numel(bool trained_only = false) const;
  /// One line on the model, the task and the data.
  std::string summary() const;
  /// The same for report.html, in a job that trains.
  protocol::RunSummary report_summary() const;
  /// Checks the weights' names and shapes, and returns their reader. Throws InputError.
  StateReader initial_weights(const Notify& notify) const;
  models::StoredNames stored_names() const;
};

struct WorkloadOptions {
  config::Facts facts;
  c10::Device device = c10::kCPU;
  /// Whether to download a hub model's weights.
  bool fetch_weights = true;
  /// False: the data files are not opened, and the task and the rows' length are assumed.
  bool read_data = true;
  Progress progress = ignore_progress;
  Notify notify;
  Team team;
};

/// Throws InputError.
Workload load_workload(const config::JobSource& source, const WorkloadOptions& options);

/// What checkpoints and exports hold beside the weights, by file name: config.json, the tokenizer and the
/// settings for generation, such that transformers serves the model as it was trained. Throws InputError.
checkpoint::Attachments attachments_of(const Workload& workload, const Notify& notify);

}  // namespace shardrun::worker
