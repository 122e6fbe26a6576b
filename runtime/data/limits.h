#pragma once

#include <cstddef>

/// Input past these is refused. docs/data.md states them.
namespace shardrun::data {

/// Of a line, a table's row or a JSON object, once it is unpacked and UTF-8.
inline constexpr std::size_t kMaxRowBytes = 128 << 20;
inline constexpr std::size_t kMaxColumns = 1 << 16;
/// In all the lists of a row.
inline constexpr std::size_t kMaxRowNumbers = 1 << 24;
/// Distinct labels, but for the numbers of a regression.
inline constexpr std::size_t kMaxClasses = 1'000'000;

inline constexpr std::size_t kMaxTokenizerBytes = 128 << 20;
inline constexpr std::size_t kMaxSentencePieceBytes = 16 << 20;
/// SentencePiece trains none longer than 512 characters.
inline constexpr std::size_t kMaxPieceBytes = 2048;
/// The normalizers of a tokenizer, or its pre-tokenizers.
inline constexpr int kMaxStages = 100;

}  // namespace shardrun::data
