#include "runtime/data/tokenizer/detokenizer.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <nlohmann/json.hpp>

#include "runtime/data/tokenizer/characters.h"
#include "runtime/data/tokenizer/family.h"
#include "runtime/data/tokenizer/stages.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Json = nlohmann::json;
using Spellings = std::vector<std::string>;
using Decoder = std::function<void(Spellings& tokens)>;

constexpr std::string_view kReplacement = "\ufffd";

void replace_each(std::string& text, std::string_view old, std::string_view fresh) {
  absl::StrReplaceAll({{old, fresh}}, &text);
}

/// Takes out the space that splitting put before punctuation and English contractions.
void close_up(std::string& text) {
  for (const std::string_view spaced : {" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"})
    replace_each(text, spaced, trim(spaced));
}

/// A model may stop inside a character. Each broken one becomes one U+FFFD.
std::string mended(std::string_view bytes) {
  std::string text;
  for (std::size_t bad = 0; (bad = find_invalid_utf8(bytes)) != std::string_view::npos;) {
    text.append(bytes.substr(0, bad)).append(kReplacement);
    bytes.remove_prefix(bad);
    const auto lead = static_cast<unsigned char>(bytes[0]);
    const std::size_t most = lead < 0xe0 || lead > 0xf4 ? 1 : lead < 0xf0 ? 2 : 3;
    const auto could_go_on = [&](std::size_t length) {
      const std::string whole = std::string(bytes.substr(0, length)).append(most + 1 - length, '\x80');
      return find_invalid_utf8(whole) == std::string_view::npos;
    };
    std::size_t length = 1;
    while (length < std::min(most, bytes.size()) && could_go_on(length + 1)) ++length;
    bytes.remove_prefix(length);
  }
  return text.append(bytes);
}

/// `change` also takes whether the token is the first.
Decoder for_each_token(std::function<void(std::string& token, bool first)> change) {
  return [change = std::move(change)](Spellings& tokens) {
    for (std::size_t i = 0; i < tokens.size(); ++i) change(tokens[i], i == 0);
  };
}

void read_spelled_bytes(Spellings& tokens) {
  std::string all;
  // An added token is plain text.
  for (const std::string& token : tokens) all += bytes_of_letters(token).value_or(token);
  tokens = {mended(all)};
}

/// Joins each run of tokens such as <0xE2> into the characters that it spells.
void read_byte_tokens(Spellings& tokens) {
  Spellings result;
  std::string run;
  const auto end_run = [&] {
    if (find_invalid_utf8(run) != std::string_view::npos) {
      result.insert(result.end(), run.size(), std::string(kReplacement));
    } else if (!run.empty()) {
      result.push_back(run);
    }
    run.clear();
  };
  for (std::string& token : tokens) {
    unsigned char byte = 0;
    if (token.size() == 6 && token.starts_with("<0x") && token.ends_with('>') &&
        std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) {
      run += static_cast<char>(byte);
      continue;
    }
    end_run();
    result.push_back(std::move(token));
  }
  end_run();
  tokens = std::move(result);
}

Decoder join_word_pieces(const std::string& prefix, bool cleanup) {
  return for_each_token([=](std::string& token, bool first) {
    if (!first) token = token.starts_with(prefix) ? token.substr(prefix.size()) : ' ' + token;
    if (cleanup) close_up(token);
  });
}

Decoder make_decoder(const Json& spec) {
  if (spec.is_null()) return [](Spellings& tokens) { tokens = {absl::StrJoin(tokens, " ")}; };
  const std::string type = spec.at("type");
  if (type == "ByteLevel") return read_spelled_bytes;
  if (type == "ByteFallback") return read_byte_tokens;
  if (type == "WordPiece") return join_word_pieces(spec.value("prefix", "##"), spec.value("cleanup", true));
  if (type == "Fuse") return [](Spellings& tokens) { tokens = {absl::StrJoin(tokens, "")}; };
  if (type == "Metaspace" || type == "BPEDecoder") {
    const std::string mark = spec.at(type == "Metaspace" ? "replacement" : "suffix");
    return for_each_token([mark](std::string& token, bool /*first*/) { replace_each(token, mark, " "); });
  }
  if (type == "Replace") {
    return for_each_token(
        [change = make_normalizer(spec)](std::string& token, bool /*first*/) { change(token); });
  }
  if (type == "Strip") {
    return for_each_token([mark = spec.at("content").get<std::string>(), start = spec.value("start", 0),
                           stop = spec.value("stop", 0)](std::string& token, bool /*first*/) {
      for (int i = 0; i < start && token.starts_with(mark); ++i) token.erase(0, mark.size());
      for (int i = 0; i < stop && token.ends_with(mark); ++i) token.resize(token.size() - mark.size());
    });
  }
  if (type != "Sequence") throw InputError("the tokenizer's decoder {:?} is not supported", type);
  std::vector<Decoder> steps;
  for (const Json& step : spec.at("decoders")) steps.push_back(make_decoder(step));
  return [steps](Spellings& tokens) {
    for (const Decoder& step : steps) step(tokens);
  };
}

}  // namespace

Detokenizer::Detokenizer(const Json& spec) {
  const Json& model = spec.at("model");
  const Json& vocabulary = model.at("vocab");
  if (vocabulary.is_array()) {
    for (std::int64_t id = 0; id < std::ssize(vocabulary); ++id) tokens_[id] = vocabulary[id].at(0);
  } else {
    for (const auto& [token, id] : vocabulary.items()) tokens_[id] = token;
  }
  std::set<std::string> special;
  for (const Json& token : spec.at("added_tokens")) {
    tokens_[token.at("id")] = token.at("content");
    if (token.value("special", false)) special.insert(token.at("content").get<std::string>());
  }
  std::erase_if(tokens_, [&](const auto& entry) { return special.contains(entry.second); });
  const Family family = spec.at("family");
  const bool follows_file =
      family == Family::kGeneric || family == Family::kOther || family == Family::kUnnamed;
  decode_ = make_decoder(follows_file && spec.contains("decoder") ? spec["decoder"] : decoder_of(family));
  // BPE keeps the text's own spaces, so transformers leaves them.
  may_tidy_ = !model.contains("merges");
  always_tidy_ = spec.at("settings").value("clean_up_tokenization_spaces", false);
}

std::string Detokenizer::decode(std::span<const std::int64_t> ids, bool tidy) const {
  Spellings tokens;
  for (const std::int64_t id : ids) {
    if (const auto found = tokens_.find(id); found != tokens_.end()) tokens.push_back(found->second);
  }
  decode_(tokens);
  std::string text = absl::StrJoin(tokens, "");
  if (may_tidy_ && (tidy || always_tidy_)) close_up(text);
  return std::string(trim(text));
}

}  // namespace shardrun::data
