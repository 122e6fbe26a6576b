#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "runtime/data/chat/renderer.h"
#include "runtime/data/chat/spellings.h"
#include "runtime/data/chat/summary.h"
#include "runtime/data/layout.h"
#include "runtime/data/tokenizer/tokenizer.h"

namespace shardrun::data {

/// Renders chats with the job's template, tokenises them, and labels the tokens to learn. Throws InputError.
class ChatRows {
 public:
  /// What these refer to must outlive it.
  struct Options {
    const Request& request;
    const Layout& layout;
    /// With the vocabulary that rows may use.
    const ModelFacts& model;
    const Spellings& spellings;
    std::int64_t max_length = 0;
    std::int64_t threads = 1;
  };

  /// Tries the template. `summary` has the job's replacements, and gets the rest.
  ChatRows(const Options& options, Tokenizer& tokenizer, ChatSummary& summary, const Notify& notify);

  /// Adds a record as one row. No two calls at once may have the same `thread`.
  void add(const Record& record, std::int64_t thread, Tokenizer& tokenizer, Rows& rows);

 private:
  /// Starts the thread's renderer, and returns what the template writes after the last answer.
  std::string start_renderer(std::int64_t thread);
  nlohmann::json request_for(const Record& record) const;
  /// Whether each token is learnt.
  std::vector<bool> mask_of(const nlohmann::json& rendered, const std::vector<std::int32_t>& ids,
                            Tokenizer& tokenizer) const;

  Options options_;
  /// Where the template is from, for messages.
  std::string origin_;
  /// The first request to each renderer.
  std::string setup_;
  std::vector<std::unique_ptr<Renderer>> renderers_;
};

}  // namespace shardrun::data
