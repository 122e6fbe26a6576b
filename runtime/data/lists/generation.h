#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "runtime/config/data_config.h"
#include "runtime/data/tokenizer/detokenizer.h"

namespace shardrun::data {

/// The default lengths in run_summarization.py and run_translation.py.
inline constexpr std::int64_t kUsualSourceLength = 1024;
inline constexpr std::int64_t kUsualTargetLength = 128;

/// What a sequence-to-sequence job needs in order to generate text.
struct GenerationPlan {
  std::int64_t max_length = 0;
  /// As in models::Generation.
  std::optional<std::int64_t> start_id;
  std::optional<std::int64_t> forced_first_id;
  /// Unset if the rows came as ids, and the model has no tokenizer that we can read.
  std::optional<Detokenizer> detokenizer;
};

/// Throws InputError.
GenerationPlan plan_generation(const config::Seq2SeqConfig& config,
                               const std::filesystem::path& tokenizer_folder, bool ready_rows);

}  // namespace shardrun::data
