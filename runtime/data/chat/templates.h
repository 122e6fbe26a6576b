#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "runtime/config/data_config.h"
#include "runtime/data/chat/summary.h"

/// Finds a job's chat template and end token. Everything here throws InputError.
namespace shardrun::data {

class Tokenizer;

/// The sources of a tokenizer's templates, by name, as transformers finds them. The usual one is "default".
std::map<std::string, std::string> read_chat_templates(const std::filesystem::path& folder);

/// The template and the end token that the job's keys put in place of the tokenizer's.
ChatSummary chat_replacements(const config::ChatConfig& config);

/// The id of the token that ends a sequence: `replacement`, or if that is empty, the tokenizer's own.
std::optional<std::int32_t> eos_id_of(Tokenizer& tokenizer, const std::string& replacement);

/// Refuses the template of another model if it writes special tokens of that model which `tokenizer` lacks.
void check_borrowed_tokens(const config::ChatConfig& config, const std::string& source, Tokenizer& tokenizer);

/// The local date, as YYYY-MM-DD.
std::string today();

}  // namespace shardrun::data
