#pragma once

#include <filesystem>

#include <nlohmann/json_fwd.hpp>

#include "runtime/data/tokenizer/stages.h"

/// Marian's tokenizer has no tokenizer.json. One SentencePiece model splits the sources and another the
/// targets, and vocab.json numbers the pieces of both.
namespace shardrun::data {

/// The folder's files in the form of a tokenizer.json. Throws InputError.
nlohmann::json marian_spec(const std::filesystem::path& folder, const nlohmann::json& settings, bool targets);

/// From the "model" of that. It takes a whole text as its word.
WordModel marian_model(const nlohmann::json& spec);

}  // namespace shardrun::data
