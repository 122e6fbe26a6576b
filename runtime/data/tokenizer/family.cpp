#include "runtime/data/tokenizer/family.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include <nlohmann/json.hpp>

namespace shardrun::data {
namespace {

using Json = nlohmann::json;
using Texts = std::map<std::string, std::string>;

constexpr const char* kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+)"
    R"(|\s+(?!\S)|\s+)";

/// A family's first name is the one to write.
constexpr auto kClassNames =
    std::to_array<std::pair<std::string_view, Family>>({{"PreTrainedTokenizerFast", Family::kGeneric},
                                                        {"PreTrainedTokenizer", Family::kGeneric},
                                                        {"TokenizersBackend", Family::kGeneric},
                                                        {"BloomTokenizer", Family::kGeneric},
                                                        {"BertTokenizer", Family::kBert},
                                                        {"ElectraTokenizer", Family::kBert},
                                                        {"DistilBertTokenizer", Family::kDistilBert},
                                                        {"GPT2Tokenizer", Family::kGpt2},
                                                        {"RobertaTokenizer", Family::kRoberta},
                                                        {"Qwen2Tokenizer", Family::kQwen2},
                                                        {"LlamaTokenizer", Family::kLlama},
                                                        {"DebertaV2Tokenizer", Family::kDebertaV2},
                                                        {"T5Tokenizer", Family::kT5},
                                                        {"XLMRobertaTokenizer", Family::kXlmRoberta},
                                                        {"MobileBertTokenizer", Family::kBert},
                                                        {"SqueezeBertTokenizer", Family::kBert},
                                                        {"BartTokenizer", Family::kRoberta},
                                                        {"LEDTokenizer", Family::kRoberta},
                                                        {"MvpTokenizer", Family::kRoberta},
                                                        {"GemmaTokenizer", Family::kGemma},
                                                        {"MBartTokenizer", Family::kMBart},
                                                        {"MBart50Tokenizer", Family::kMBart50},
                                                        {"NllbTokenizer", Family::kNllb},
                                                        {"MarianTokenizer", Family::kMarian}});

/// The types of model, divided by spaces, that get each class when the files name none.
constexpr auto kUsualClasses = std::to_array<std::pair<Family, std::string_view>>(
    {{Family::kGeneric, "llama"},
     {Family::kBert,
      "bert convbert distilbert electra ernie megatron-bert mobilebert nomic_bert squeezebert"},
     {Family::kGpt2, "codegen dbrx gpt2 gpt_neo gptj opt phi starcoder2"},
     {Family::kRoberta, "bart data2vec-text ibert led longformer mra mvp roberta roberta-prelayernorm"},
     {Family::kQwen2, "qwen2_moe qwen3 qwen3_moe qwen3_next"},
     {Family::kDebertaV2, "deberta-v2"},
     {Family::kXlmRoberta, "xlm-roberta xmod"},
     {Family::kT5, "mt5 switch_transformers t5"},
     {Family::kGemma, "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma t5gemma"},
     {Family::kMBart, "mbart"},
     {Family::kNllb, "nllb-moe"},
     {Family::kMarian, "marian"},
     // Their older files have the names of another class's, whose rules would give wrong ids.
     {Family::kOther,
      "albert big_bird biogpt blenderbot blenderbot-small camembert ctrl deberta esm flaubert fnet fsmt "
      "funnel "
      "gpt-sw3 m2m_100 mpnet openai-gpt pegasus plbart reformer rembert roformer xglm xlm xlnet"}});

/// AutoTokenizer follows the tokenizer.json of these types of model, whichever class their files name.
constexpr std::string_view kAlwaysGeneric =
    "bigbird_pegasus deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 ernie4_5 ernie4_5_moe flex_olmo glm "
    "glm4 "
    "glm4_moe glm4_moe_lite gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared hyperclovax "
    "jamba "
    "kimi_linear mimo_v2_flash minicpm3 minimax_m2 ministral ministral3 mistral mistral3 mixtral modernbert "
    "nemotron nystromformer olmo2 olmo3 olmo_hybrid pegasus_x persimmon phi3 phimoe stablelm umt5 "
    "xlm-roberta-xl";

std::string text_field(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

bool has_model_type(std::string_view model_types, const Json& model_config) {
  return (' ' + std::string(model_types) + ' ').find(' ' + text_field(model_config, "model_type") + ' ') !=
         std::string::npos;
}

bool flag(const Json& settings, const char* key, bool otherwise) {
  return settings.contains(key) && !settings[key].is_null() ? settings[key].get<bool>() : otherwise;
}

bool is_bert(Family family) { return family == Family::kBert || family == Family::kDistilBert; }

bool works_on_bytes(Family family) {
  return family == Family::kGpt2 || family == Family::kRoberta || family == Family::kQwen2;
}

Texts usual_tokens(Family family) {
  constexpr const char* kEnd = "<|endoftext|>";
  if (family == Family::kGpt2) return {{"unk", kEnd}, {"bos", kEnd}, {"eos", kEnd}};
  if (family == Family::kQwen2) return {{"unk", kEnd}, {"pad", kEnd}, {"eos", kEnd}};
  if (family == Family::kLlama) return {{"unk", "<unk>"}, {"bos", "<s>"}, {"eos", "</s>"}};
  if (family == Family::kT5 || family == Family::kMarian)
    return {{"unk", "<unk>"}, {"pad", "<pad>"}, {"eos", "</s>"}};
  if (family == Family::kGemma)
    return {{"unk", "<unk>"}, {"bos", "<bos>"}, {"eos", "<eos>"}, {"pad", "<pad>"}, {"mask", "<mask>"}};
  if (family == Family::kRoberta || family == Family::kXlmRoberta || has_languages(family)) {
    return {{"bos", "<s>"},   {"eos", "</s>"}, {"unk", "<unk>"},  {"sep", "</s>"},
            {"pad", "<pad>"}, {"cls", "<s>"},  {"mask", "<mask>"}};
  }
  Texts bert{{"unk", "[UNK]"}, {"sep", "[SEP]"}, {"pad", "[PAD]"}, {"cls", "[CLS]"}, {"mask", "[MASK]"}};
  if (family == Family::kDebertaV2) bert.merge(Texts{{"bos", "[CLS]"}, {"eos", "[SEP]"}});
  return is_bert(family) || family == Family::kDebertaV2 ? bert : Texts();
}

Json stage(const char* type, Json fields = Json::object()) {
  fields["type"] = type;
  return fields;
}

Json in_turn(const Json& first, const Json& second) {
  return stage("Sequence", {{"pretokenizers", Json::array({first, second})}});
}

Json metaspace_spec(const char* prepend_scheme, bool split = true) {
  return stage("Metaspace", {{"replacement", "▁"}, {"prepend_scheme", prepend_scheme}, {"split", split}});
}

bool is_byte_level(const Json& spec) {
  return spec.value("pre_tokenizer", Json()).dump().find("\"ByteLevel\"") != std::string::npos;
}

/// Whether the vocabulary or the added tokens hold the class's token of this name, such as "cls".
bool knows(Family family, const std::string& name, const Json& settings, const Json& spec) {
  const Json token = settings.value(name + "_token", Json(usual_tokens(family).at(name)));
  const std::string text = token.is_string() ? token.get<std::string>() : text_field(token, "content");
  const Json added = spec.value("added_tokens", Json::array());
  return spec.at("model").at("vocab").contains(text) ||
         std::any_of(added.begin(), added.end(), [&](const Json& one) { return one.at("content") == text; });
}

void bert_rules(const Json& settings, Json& spec) {
  const Json& unknown = settings.at("unk_token");
  spec["model"].update({{"unk_token", unknown.is_object() ? unknown.at("content") : unknown},
                        {"continuing_subword_prefix", "##"},
                        {"max_input_chars_per_word", 100}});
  spec["normalizer"] =
      stage("BertNormalizer", {{"clean_text", true},
                               {"handle_chinese_chars", flag(settings, "tokenize_chinese_chars", true)},
                               {"strip_accents", settings.value("strip_accents", Json())},
                               {"lowercase", flag(settings, "do_lower_case", true)}});
  spec["pre_tokenizer"] = stage("BertPreTokenizer");
}

void set_bpe_options(Json& model, bool byte_fallback) {
  for (const char* option : {"dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix",
                             "fuse_unk", "ignore_merges"}) {
    model.erase(option);
  }
  model["byte_fallback"] = byte_fallback;
}

void byte_level_rules(bool qwen2, const Json& settings, Json& spec) {
  set_bpe_options(spec["model"], false);
  const Json bytes = stage("ByteLevel", {{"add_prefix_space", flag(settings, "add_prefix_space", false)},
                                         {"trim_offsets", !qwen2},
                                         {"use_regex", !qwen2}});
  const Json words =
      stage("Split", {{"pattern", {{"Regex", kQwen2Words}}}, {"behavior", "Isolated"}, {"invert", false}});
  spec["normalizer"] = qwen2 ? stage("NFC") : Json();
  spec["pre_tokenizer"] = qwen2 ? in_turn(words, bytes) : bytes;
}

void llama_rules(const Json& settings, Json& spec) {
  set_bpe_options(spec["model"], true);
  const char* scheme = flag(settings, "legacy", false) ? "always" : "first";
  spec["normalizer"] = nullptr;
  spec["pre_tokenizer"] = metaspace_spec(flag(settings, "add_prefix_space", true) ? scheme : "never", false);
}

void deberta_rules(const Json& settings, Json& spec) {
  Json& model = spec["model"];
  const Json& token = settings.at("unk_token");
  const Json& pieces = model.at("vocab");
  const auto unknown = std::find(pieces.begin(), pieces.end(),
                                 Json::array({token.is_object() ? token.at("content") : token, 0.0}));
  if (unknown != pieces.end()) model["unk_id"] = unknown - pieces.begin();
  model["byte_fallback"] = false;

  Json steps = Json::array();
  if (flag(settings, "do_lower_case", false)) steps.push_back(stage("Lowercase"));
  steps.push_back(stage("Replace", {{"pattern", {{"Regex", R"(\s{2,}|[\n\r\t])"}}}, {"content", " "}}));
  steps.push_back(stage("NFC"));
  steps.push_back(stage("Strip", {{"strip_left", false}, {"strip_right", true}}));
  spec["normalizer"] = stage("Sequence", {{"normalizers", steps}});
  const Json words = metaspace_spec(flag(settings, "add_prefix_space", true) ? "always" : "first");
  spec["pre_tokenizer"] =
      flag(settings, "split_by_punct", false) ? in_turn(stage("Punctuation"), words) : words;
}

/// XLM-RoBERTa's and T5's.
void unigram_rules(int unknown_id, bool prefix_space, Json& spec) {
  spec["model"]["unk_id"] = unknown_id;
  spec["model"]["byte_fallback"] = false;
  const Json given = std::exchange(spec["normalizer"], nullptr);
  for (const Json& step : given.contains("normalizers") ? given["normalizers"] : Json::array({given})) {
    if (text_field(step, "type") == "Precompiled") spec["normalizer"] = step;
  }
  spec["pre_tokenizer"] =
      in_turn(stage("WhitespaceSplit"), metaspace_spec(prefix_space ? "always" : "never"));
}

/// A BPE model in which a run of unknown characters is one token.
void fuse_unknown(const Json& settings, bool byte_fallback, Json& model) {
  set_bpe_options(model, byte_fallback);
  const Json& unknown = settings.at("unk_token");
  model.update({{"unk_token", unknown.is_object() ? unknown.at("content") : unknown}, {"fuse_unk", true}});
}

void gemma_rules(const Json& settings, Json& spec) {
  fuse_unknown(settings, true, spec["model"]);
  spec["normalizer"] = stage("Replace", {{"pattern", {{"String", " "}}}, {"content", "▁"}});
  spec["pre_tokenizer"] = nullptr;
}

void multilingual_rules(Family family, Json& settings, Json& spec) {
  if (!settings["src_lang"].is_string())
    settings["src_lang"] = family == Family::kNllb ? "eng_Latn" : "en_XX";
  unigram_rules(3, true, spec);
  if (family == Family::kNllb) fuse_unknown(settings, false, spec["model"]);
  Json& normalizer = spec["normalizer"];
  if (family == Family::kMBart) {
    normalizer = nullptr;
    return;
  }
  if (family == Family::kMBart50 || !normalizer.is_null()) {
    const Json one_space = stage("Replace", {{"pattern", {{"Regex", " {2,}"}}}, {"content", " "}});
    normalizer = stage("Sequence", {{"normalizers", Json::array({normalizer, one_space})}});
  }
  spec["pre_tokenizer"] = metaspace_spec("always");
}

/// For a class whose stages are those of the file.
void apply_settings(const Json& settings, Json& spec) {
  const auto apply = [&](const char* part, const char* type, const char* setting, const char* key) {
    if (!settings.contains(setting) || text_field(spec[part], "type") != type) return;
    const bool null_counts = std::string_view(setting) == "strip_accents";
    if (null_counts || !settings[setting].is_null()) spec[part][key] = settings[setting];
  };
  apply("normalizer", "BertNormalizer", "do_lower_case", "lowercase");
  apply("normalizer", "BertNormalizer", "strip_accents", "strip_accents");
  apply("normalizer", "BertNormalizer", "tokenize_chinese_chars", "handle_chinese_chars");
  apply("pre_tokenizer", "ByteLevel", "add_prefix_space", "add_prefix_space");
}

}  // namespace

std::string named_class(const Json& settings, const Json& model_config) {
  const std::string name = text_field(settings, "tokenizer_class");
  return name.empty() ? text_field(model_config, "tokenizer_class") : name;
}

std::optional<Family> forced_family(const Json& model_config) {
  if (has_model_type(kAlwaysGeneric, model_config)) return Family::kGeneric;
  return has_model_type("qwen2", model_config) ? std::optional(Family::kQwen2) : std::nullopt;
}

Family choose_family(const Json& settings, const Json& model_config) {
  const std::string name = named_class(settings, model_config);
  const Json code = settings.value("auto_map", Json());
  const bool names_code = code.is_array() || code.contains("AutoTokenizer");
  if (const auto forced = forced_family(model_config); forced && (name.empty() || !names_code))
    return *forced;
  for (const auto& [known, family] : kClassNames) {
    if (name == known || name == std::string(known) + "Fast") return family;
  }
  if (!name.empty()) return Family::kOther;
  for (const auto& [family, model_types] : kUsualClasses) {
    if (has_model_type(model_types, model_config)) return family;
  }
  return Family::kUnnamed;
}

std::string class_name(Family family) {
  for (const auto& [name, owner] : kClassNames) {
    if (owner == family) return std::string(name);
  }
  return std::string(kClassNames[0].first);
}

bool fits(Family family, const Json& settings, const Json& spec) {
  const Json& model = spec.at("model");
  if (works_on_bytes(family)) {
    // Where nobody chose GPT-2's class, it must not bring an end token that the model has never seen.
    return model.contains("merges") && is_byte_level(spec) &&
           (family != Family::kGpt2 || settings.contains("tokenizer_class") ||
            knows(family, "eos", settings, spec));
  }
  if (is_bert(family)) {
    return !model.contains("merges") && text_field(model, "continuing_subword_prefix") == "##" &&
           !is_byte_level(spec) && knows(family, "unk", settings, spec) &&
           knows(family, "cls", settings, spec) && knows(family, "sep", settings, spec);
  }
  if (family == Family::kLlama || family == Family::kGemma || family == Family::kNllb)
    return model.contains("merges") && !is_byte_level(spec);
  if (family == Family::kMarian) return false;
  const bool unigram = family == Family::kDebertaV2 || family == Family::kXlmRoberta ||
                       family == Family::kT5 || has_languages(family);
  return !unigram || model.at("vocab").is_array();
}

void apply_rules(Family family, Json& settings, Json& spec) {
  for (const auto& [name, token] : usual_tokens(family)) settings.emplace(name + "_token", token);
  // A class that we do not know may well give token types.
  const bool typed = family == Family::kBert || family == Family::kDebertaV2 || family == Family::kOther ||
                     family == Family::kUnnamed;
  if (settings["model_input_names"].empty()) {
    settings["model_input_names"] = typed ? Json::array({"input_ids", "token_type_ids", "attention_mask"})
                                          : Json::array({"input_ids", "attention_mask"});
  }
  if (is_bert(family)) return bert_rules(settings, spec);
  if (works_on_bytes(family)) return byte_level_rules(family == Family::kQwen2, settings, spec);
  if (family == Family::kLlama) return llama_rules(settings, spec);
  if (family == Family::kDebertaV2) return deberta_rules(settings, spec);
  if (family == Family::kXlmRoberta) return unigram_rules(3, flag(settings, "add_prefix_space", true), spec);
  if (family == Family::kT5) return unigram_rules(2, true, spec);
  if (family == Family::kGemma) return gemma_rules(settings, spec);
  if (has_languages(family)) return multilingual_rules(family, settings, spec);
  if (family != Family::kGeneric) apply_settings(settings, spec);
}

Json decoder_of(Family family) {
  if (is_bert(family)) return stage("WordPiece", {{"prefix", "##"}, {"cleanup", true}});
  if (works_on_bytes(family)) return stage("ByteLevel", {{"add_prefix_space", true}, {"trim_offsets", true}});
  const Json steps = Json::array({stage("Replace", {{"pattern", {{"String", "▁"}}}, {"content", " "}}),
                                  stage("ByteFallback"), stage("Fuse"),
                                  stage("Strip", {{"content", " "}, {"start", 1}, {"stop", 0}})});
  return stage("Sequence", {{"decoders", steps}});
}

bool language_comes_last(Family family, const Json& settings) {
  return family == Family::kMBart || (family == Family::kNllb && flag(settings, "legacy_behaviour", false));
}

TemplateText template_of(Family family, const Json& settings, bool has_tokenizer_json) {
  if (language_comes_last(family, settings)) return {"A eos_token src_lang", "A B eos_token src_lang"};
  if (has_languages(family)) return {"src_lang A eos_token", "src_lang A B eos_token"};
  if (family == Family::kMarian) return {"A eos_token", "A B eos_token"};
  if (is_bert(family) || family == Family::kDebertaV2) {
    return {"cls_token A sep_token", "cls_token A sep_token B:1 sep_token:1"};
  }
  if (family == Family::kRoberta)
    return {"cls_token A sep_token", "cls_token A sep_token sep_token B sep_token"};
  if (family == Family::kXlmRoberta) {
    return {"bos_token A eos_token", "bos_token A eos_token eos_token B eos_token"};
  }
  if (family == Family::kT5) return {"A eos_token", "A eos_token B eos_token"};
  if (has_tokenizer_json) return {};
  const bool bos = flag(settings, "add_bos_token", false) && settings.contains("bos_token");
  const bool eos = flag(settings, "add_eos_token", false) && settings.contains("eos_token");
  const std::string single = std::string(bos ? "bos_token A" : "A") + (eos ? " eos_token" : "");
  return {single, single + (bos ? " bos_token:1 B:1" : " B:1") + (eos ? " eos_token:1" : "")};
}

}  // namespace shardrun::data
