#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>

#include "runtime/base/files.h"
#include "runtime/data/dataset.h"
#include "worker/train/scores.h"

namespace shardrun::worker {

/// The text that some rows add to each file of predictions: first to the one that the task's example script
/// writes, and then to predict_results.jsonl.
using PredictionTexts = std::array<std::string, 2>;

/// For a batch of test rows, as Data::test gave it. It uses `generated` in sequence to sequence, and
/// otherwise `logits`, which has a row for each of the batch's rows or words.
PredictionTexts describe_predictions(const data::Data& data, std::int64_t first_row, const data::Batch& batch,
                                     const at::Tensor& logits, const Generated& generated);

/// The two files. They appear only once they are whole. Throws StorageError.
class PredictionFiles {
 public:
  PredictionFiles(const std::filesystem::path& folder, config::Task task, const std::string& suffix);
  PredictionFiles(const PredictionFiles&) = delete;
  PredictionFiles& operator=(const PredictionFiles&) = delete;
  ~PredictionFiles();

  void append(const PredictionTexts& texts);
  void publish();

 private:
  std::array<std::filesystem::path, 2> paths_;
  std::array<File, 2> drafts_;
};

}  // namespace shardrun::worker
