#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace shardrun {

inline constexpr std::array kTokenizerFiles{"tokenizer.json", "tokenizer_config.json",
                                            "special_tokens_map.json", "added_tokens.json",
                                            "chat_template.jinja"};
/// These matter only without a tokenizer.json.
inline constexpr std::array kVocabularyFiles{"vocab.txt",       "vocab.json",   "merges.txt",
                                             "spm.model",       "spiece.model", "sentencepiece.bpe.model",
                                             "tokenizer.model", "source.spm",   "target.spm"};
inline constexpr const char* kChatTemplateFolder = "additional_chat_templates";

/// Whether a loader would take a file of this name for a model's weights, or for their index.
bool is_weights_name(const std::string& name);

/// The files of a folder that loaders read as parts of a model: weights, configuration and tokenizer. The
/// names are sorted, and relative to the folder.
std::vector<std::string> model_files_in(const std::filesystem::path& folder);

/// The file of each tensor, from the index of weights that are in several. Throws InputError.
std::map<std::string, std::string> read_weight_map(const std::filesystem::path& index);

}  // namespace shardrun
