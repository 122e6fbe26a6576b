#include "runtime/data/tokenizer/marian.h"

#include <memory>
#include <unordered_map>

#include <nlohmann/json.hpp>
#include <sentencepiece_processor.h>

#include "runtime/base/files.h"
#include "runtime/data/tokenizer/vocabulary_files.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {

nlohmann::json marian_spec(const std::filesystem::path& folder, const nlohmann::json& settings,
                           bool targets) {
  using Json = nlohmann::json;
  for (const char* key : {"separate_vocabs", "sp_model_kwargs"}) {
    const Json value = settings.value(key, Json());
    if (value.empty() || value == false) continue;
    throw InputError(
        "the tokenizer in {} sets {}, which is not supported; tokenise the data yourself, and give rows of "
        "input_ids and labels",
        folder.string(), key);
  }
  const std::string pieces =
      read_file(folder / (targets ? "target.spm" : "source.spm"), kMaxSentencePieceBytes);
  const Json unknown = settings.value("unk_token", Json("<unk>"));
  Json spec{{"normalizer", nullptr}, {"pre_tokenizer", nullptr}};
  spec["model"] = {{"type", "Marian"},
                   {"vocab", read_object(folder / "vocab.json")},
                   {"unk_token", unknown.is_object() ? unknown.at("content") : unknown},
                   {"pieces", Json::binary(std::vector<std::uint8_t>(pieces.begin(), pieces.end()))}};
  return spec;
}

WordModel marian_model(const nlohmann::json& spec) {
  const auto splitter = std::make_shared<sentencepiece::SentencePieceProcessor>();
  const auto& bytes = spec.at("pieces").get_binary();
  if (!splitter->LoadFromSerializedProto(std::string(bytes.begin(), bytes.end())).ok())
    throw InputError("source.spm or target.spm is not a whole SentencePiece model; download it again");
  auto vocabulary = spec.at("vocab").get<std::unordered_map<std::string, std::int32_t>>();
  const std::int32_t unknown = spec.at("vocab").at(spec.at("unk_token").get<std::string>());
  return [splitter, vocabulary = std::move(vocabulary), unknown](std::string_view text,
                                                                 std::vector<std::int32_t>& ids) {
    const auto add = [&](const std::string& piece) {
      const auto found = vocabulary.find(piece);
      ids.push_back(found != vocabulary.end() ? found->second : unknown);
    };
    // A model of several target languages is told which to write by a code such as >>fra<<.
    if (const std::size_t end = text.find("<<"); text.starts_with(">>") && end != std::string_view::npos) {
      add(std::string(text.substr(0, end + 2)));
      text.remove_prefix(end + 2);
    }
    std::vector<std::string> pieces;
    if (!splitter->Encode(text, &pieces).ok()) throw InputError("cannot tokenise {:?}", excerpt(text));
    for (const std::string& piece : pieces) add(piece);
  };
}

}  // namespace shardrun::data
