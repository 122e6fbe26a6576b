#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardrun::data {

/// What a causal model's export must have, to be served as it was trained.
struct ChatSummary {
  /// Each is empty unless the job replaces the tokenizer's own.
  std::string chat_template;
  std::string eos_token;
  /// The tokens that end the assistant's turn.
  std::vector<std::int64_t> stop_ids;
  /// The date that the template printed, as YYYY-MM-DD. Empty if it asks for none.
  std::string date;
};

}  // namespace shardrun::data
