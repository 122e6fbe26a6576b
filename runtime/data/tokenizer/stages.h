#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "runtime/base/error.h"
#include "runtime/data/limits.h"

/// The stages of a tokenizer, each made from its part of tokenizer.json, which may be null.
namespace shardrun::data {

using Normalizer = std::function<void(std::string& text)>;
Normalizer make_normalizer(const nlohmann::json& spec);

/// Takes a piece of text, which is never empty and lasts only for the call, and whether the whole text starts
/// with it.
using Emit = std::function<void(std::string_view piece, bool at_start)>;
using PreTokenizer = std::function<void(std::string_view text, bool at_start, const Emit& emit)>;
PreTokenizer make_pre_tokenizer(const nlohmann::json& spec);

/// GPT-2 spells each byte as a visible character: itself if it is one, or else the next from U+0100.
std::array<char32_t, 256> letters_of_bytes();

/// Appends a word's ids. Unlike the other stages, it is safe from several threads.
using WordModel = std::function<void(std::string_view word, std::vector<std::int32_t>& ids)>;
WordModel make_word_model(const nlohmann::json& spec);

/// Where the special tokens go.
struct Templates {
  struct Piece {
    /// 0 or 1 for the first or second text, and -1 for the token `id`.
    int text = -1;
    std::int32_t id = 0;
    std::uint32_t type = 0;
  };

  std::vector<Piece> single{{.text = 0}};
  std::vector<Piece> pair{{.text = 0}, {.text = 1, .type = 1}};
};
Templates make_templates(const nlohmann::json& spec);

[[noreturn]] inline void refuse_stage(std::string_view stage, std::string_view type) {
  throw InputError("the {} {:?} is not supported; tokenise the data yourself, and give rows of input_ids",
                   stage, type);
}

/// Refuses a text that has grown too long, since stages that each double it would soon fill any memory.
inline void check_growth(std::string_view text) {
  constexpr std::size_t kLimit = 4 * kMaxRowBytes;
  if (text.size() > kLimit)
    throw InputError("the tokenizer's stages make a text longer than {} MiB, the limit", kLimit >> 20);
}

}  // namespace shardrun::data
