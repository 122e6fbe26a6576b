#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace shardrun::data {

/// What a SentencePiece model's file holds. Transformers builds its own pipeline from these parts, with ids
/// that differ from the library's, so we do too.
struct SentencePieceModel {
  struct Piece {
    std::string text;
    double score = 0;
    /// A control symbol or one of the user's: it is found in the text as it is.
    bool symbol = false;
  };

  std::vector<Piece> pieces;
  /// Otherwise it is BPE.
  bool unigram = false;
  bool byte_fallback = false;
  std::int64_t unknown_id = 0;
  /// The normalisation rules, in base 64 as in tokenizer.json. May be empty.
  std::string character_map;
};

/// Throws InputError.
SentencePieceModel read_sentencepiece(const std::filesystem::path& file);

}  // namespace shardrun::data
