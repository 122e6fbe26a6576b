#include "runtime/data/tokenizer/sentencepiece.h"

#include <absl/strings/escaping.h>
#include <sentencepiece_model.pb.h>

#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/data/limits.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {

SentencePieceModel read_sentencepiece(const std::filesystem::path& file) {
  using Piece = sentencepiece::ModelProto::SentencePiece;
  using Trainer = sentencepiece::TrainerSpec;
  sentencepiece::ModelProto proto;
  const bool parsed = proto.ParseFromString(read_file(file, kMaxSentencePieceBytes));
  const Trainer& trainer = proto.trainer_spec();
  const auto is_text = [](const Piece& piece) {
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
  SentencePieceModel model{
      .unigram = trainer.model_type() == Trainer::UNIGRAM,
      .byte_fallback = trainer.byte_fallback(),
      .unknown_id = trainer.unk_id(),
      .character_map = absl::Base64Escape(proto.normalizer_spec().precompiled_charsmap())};
  for (const Piece& piece : proto.pieces()) {
    model.pieces.push_back({piece.piece(), piece.score(),
                            piece.type() == Piece::CONTROL || piece.type() == Piece::USER_DEFINED});
  }
  return model;
}

}  // namespace shardrun::data
