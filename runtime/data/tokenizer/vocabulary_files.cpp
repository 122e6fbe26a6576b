#include "runtime/data/tokenizer/vocabulary_files.h"

#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include <absl/strings/escaping.h>
#include <nlohmann/json.hpp>
#include <sentencepiece_model.pb.h>

#include "runtime/base/error.h"
#include "runtime/base/input_limits.h"
#include "runtime/data/formats/text_stream.h"
#include "runtime/data/limits.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Trainer = sentencepiece::TrainerSpec;

struct ScoredPiece {
  std::string text;
  double score = 0;
  /// A control symbol or one of the user's: it is found in the text as it is.
  bool symbol = false;
};
using Pieces = std::vector<ScoredPiece>;

constexpr std::int64_t kMaxExtraIds = 1 << 16;

std::string read_text(const fs::path& file) {
  TextStream text(file, {.utf8_only = true});
  bool small = !fs::is_regular_file(file) || fs::file_size(file) <= kMaxTokenizerBytes;
  while (small && text.read_more()) small = text.rest().size() <= kMaxTokenizerBytes;
  if (!small) {
    throw InputError("{} is larger than {} MiB, the limit for a tokenizer's file", file.string(),
                     kMaxTokenizerBytes >> 20);
  }
  return std::string(text.rest());
}

std::vector<std::string> read_lines(const fs::path& file) {
  std::istringstream text(read_text(file));
  if (std::cmp_greater(std::ranges::count(text.view(), '\n'), kMaxJsonValues)) {
    throw InputError("{} has more than {} lines, the limit", file.string(), kMaxJsonValues);
  }
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.emplace_back(trim_end(line));
  return lines;
}

std::string token_text(const Json& settings, const char* key, const char* otherwise) {
  const Json token = settings.value(key, Json(otherwise));
  return token.is_object() ? token.at("content") : token;
}

Json word_piece_spec(const fs::path& folder) {
  Json vocabulary = Json::object();
  std::int64_t id = 0;
  for (const std::string& token : read_lines(folder / "vocab.txt")) vocabulary[token] = id++;
  return {{"model", {{"type", "WordPiece"}, {"vocab", std::move(vocabulary)}}}};
}

Json byte_level_spec(const fs::path& folder) {
  std::vector<std::string> merges = read_lines(folder / "merges.txt");
  std::erase_if(merges, [](const std::string& line) { return line.empty() || line.starts_with("#version"); });
  return {{"model", {{"type", "BPE"}, {"vocab", read_object(folder / "vocab.json")}, {"merges", merges}}}};
}

sentencepiece::ModelProto read_sentencepiece(const fs::path& file) {
  sentencepiece::ModelProto proto;
  const bool parsed = proto.ParseFromString(read_file(file, kMaxSentencePieceBytes));
  const Trainer& trainer = proto.trainer_spec();
  const auto is_text = [](const auto& piece) {
    return !piece.piece().empty() && piece.piece().size() <= kMaxPieceBytes &&
           find_invalid_utf8(piece.piece()) == std::string_view::npos;
  };
  if (!parsed || trainer.unk_id() < 0 || trainer.unk_id() >= proto.pieces_size() ||
      !std::ranges::all_of(proto.pieces(), is_text)) {
    throw InputError("{} is not a whole SentencePiece model; download it again, or give a tokenizer.json",
                     file.string());
  }
  if (trainer.model_type() != Trainer::UNIGRAM && trainer.model_type() != Trainer::BPE) {
    throw InputError("{} is a word or character model; only unigram and BPE are supported", file.string());
  }
  return proto;
}

/// XLM-RoBERTa has fairseq's special tokens in place of SentencePiece's, and T5 has its sentinels.
void add_family_pieces(Family family, const Json& settings, Pieces& pieces) {
  if (family == Family::kXlmRoberta) {
    pieces.erase(pieces.begin(), pieces.begin() + std::min<std::ptrdiff_t>(3, std::ssize(pieces)));
    pieces.insert(pieces.begin(), {{token_text(settings, "bos_token", "<s>")},
                                   {token_text(settings, "pad_token", "<pad>")},
                                   {token_text(settings, "eos_token", "</s>")},
                                   {token_text(settings, "unk_token", "<unk>")}});
    pieces.push_back({token_text(settings, "mask_token", "<mask>")});
  } else if (family == Family::kT5) {
    const auto count = settings.value<std::int64_t>("extra_ids", 100);
    if (count > kMaxExtraIds) throw InputError("extra_ids is {}; the limit is {}", count, kMaxExtraIds);
    for (std::int64_t i = count - 1; i >= 0; --i)
      pieces.push_back({fmt::format("<extra_id_{}>", i), 0, true});
  }
}

/// SentencePiece stores no merges: any two pieces that spell a third merge, in the order of its id.
Json bpe_model(const Pieces& pieces) {
  Json vocabulary = Json::object();
  for (std::size_t id = 0; id < pieces.size(); ++id) vocabulary[pieces[id].text] = id;
  Json merges = Json::array();
  for (const auto& piece : pieces) {
    std::size_t at = 0;
    for (next_character(piece.text, at); at < piece.text.size(); next_character(piece.text, at)) {
      const std::string left = piece.text.substr(0, at);
      const std::string right = piece.text.substr(at);
      if (vocabulary.contains(left) && vocabulary.contains(right))
        merges.push_back(Json::array({left, right}));
    }
  }
  return {
      {"type", "BPE"}, {"vocab", std::move(vocabulary)}, {"merges", std::move(merges)}, {"fuse_unk", true}};
}

Json unigram_model(const Pieces& pieces) {
  Json vocabulary = Json::array();
  for (const auto& piece : pieces) vocabulary.push_back(Json::array({piece.text, piece.score}));
  return {{"type", "Unigram"}, {"vocab", std::move(vocabulary)}};
}

/// Transformers builds its own stages from the model's parts, with ids that differ from those of the
/// SentencePiece library, so we do too.
Json sentencepiece_spec(const fs::path& file, Family family, Json& settings) {
  const sentencepiece::ModelProto proto = read_sentencepiece(file);
  const Trainer& trainer = proto.trainer_spec();
  Pieces pieces;
  for (const auto& piece : proto.pieces()) {
    using Stored = sentencepiece::ModelProto::SentencePiece;
    const bool symbol = piece.type() == Stored::CONTROL || piece.type() == Stored::USER_DEFINED;
    pieces.push_back({piece.piece(), piece.score(), symbol});
  }
  const std::string unknown = pieces[trainer.unk_id()].text;
  const std::string character_map = absl::Base64Escape(proto.normalizer_spec().precompiled_charsmap());
  add_family_pieces(family, settings, pieces);
  const bool bpe =
      family == Family::kLlama || (family == Family::kGeneric && trainer.model_type() == Trainer::BPE);
  Json spec{{"added_tokens", Json::array()}};
  spec["model"] = bpe ? bpe_model(pieces) : unigram_model(pieces);
  spec["model"].update(
      {{"unk_token", unknown}, {"unk_id", trainer.unk_id()}, {"byte_fallback", trainer.byte_fallback()}});
  spec["normalizer"] = {{"type", "Sequence"},
                        {"normalizers",
                         {{{"type", "Precompiled"}, {"precompiled_charsmap", character_map}},
                          {{"type", "Replace"}, {"pattern", {{"String", " "}}}, {"content", "▁"}}}}};
  // A list of special tokens in the settings takes the place of the model's own.
  const bool listed =
      settings.contains("additional_special_tokens") || settings.contains("extra_special_tokens");
  for (std::size_t id = 0; id < pieces.size(); ++id) {
    const std::string& text = pieces[id].text;
    if (family == Family::kGeneric && (text == "<s>" || text == "</s>" || text == unknown)) {
      settings.emplace(text == unknown ? "unk_token" : text == "<s>" ? "bos_token" : "eos_token", text);
    }
    if (pieces[id].symbol && !listed) {
      spec["added_tokens"].push_back({{"id", id}, {"content", text}, {"special", true}});
    }
  }
  return spec;
}

}  // namespace

Json read_object(const fs::path& file) {
  if (!fs::exists(file)) return Json::object();
  // A model's configuration may have numbers that JSON lacks.
  const std::string text = file.filename() == "config.json" ? read_json_file(file) : read_text(file);
  check_json_limits(text, file.string());
  try {
    Json object = Json::parse(text);
    if (!object.is_object()) {
      throw InputError("{} holds a JSON {}, not an object", file.string(), object.type_name());
    }
    return object;
  } catch (const Json::exception& error) {
    throw InputError("{} is not valid JSON: {}", file.string(), excerpt(error.what(), 200));
  }
}

Json spec_from_vocabulary(const fs::path& folder, bool named, Family& family, Json& settings) {
  constexpr std::array<std::pair<const char*, Family>, 10> kFiles{
      {{"vocab.txt", Family::kBert},
       {"vocab.txt", Family::kDistilBert},
       {"merges.txt", Family::kGpt2},
       {"merges.txt", Family::kRoberta},
       {"merges.txt", Family::kQwen2},
       {"spm.model", Family::kDebertaV2},
       {"sentencepiece.bpe.model", Family::kXlmRoberta},
       {"spiece.model", Family::kT5},
       {"tokenizer.model", Family::kGeneric},
       {"tokenizer.model", Family::kLlama}}};
  std::vector<std::pair<fs::path, Family>> found;
  for (const auto& [name, owner] : kFiles) {
    const fs::path file = folder / name;
    if (file.filename() == "merges.txt" && !fs::exists(folder / "vocab.json")) continue;
    if (fs::is_regular_file(file)) found.emplace_back(file, owner);
  }
  auto chosen = std::ranges::find(found, family, &std::pair<fs::path, Family>::second);
  if (chosen == found.end() && !named) chosen = found.begin();
  if (chosen != found.end()) {
    const fs::path& file = chosen->first;
    family = chosen->second;
    if (file.extension() == ".model") return sentencepiece_spec(file, family, settings);
    return file.filename() == "vocab.txt" ? word_piece_spec(folder) : byte_level_spec(folder);
  }
  if (!found.empty()) {
    throw InputError(
        "the tokenizer class of {} is not supported with only {}; save_pretrained writes a tokenizer.json",
        folder.string(), found[0].first.filename().string());
  }
  throw InputError(
      "{} has no tokenizer.json, SentencePiece model, vocab.txt, or vocab.json with merges.txt; set "
      "tokenizer_name, or give rows of input_ids",
      folder.string());
}

}  // namespace shardrun::data
