#include <nlohmann/json.hpp>

#include "runtime/data/rows.h"
#include "runtime/data/tokenizer/stages.h"

namespace shardrun::data {
namespace {

using Json = nlohmann::json;
using Piece = Templates::Piece;

std::vector<Piece> read_template(const Json& items, const Json& special_tokens) {
  std::vector<Piece> pieces;
  for (const Json& item : items) {
    const bool is_text = item.contains("Sequence");
    const Json& fields = item.at(is_text ? "Sequence" : "SpecialToken");
    const std::string name = fields.at("id");
    const std::uint32_t type = fields.at("type_id");
    if (type >= Token::kTypeLimit) refuse_stage("type_id", std::to_string(type));
    if (is_text) {
      pieces.push_back({.text = name == "A" ? 0 : 1, .type = type});
      continue;
    }
    for (const Json& id : special_tokens.at(name).at("ids")) pieces.push_back({.id = id, .type = type});
  }
  return pieces;
}

/// A ByteLevel post-processor moves offsets, and leaves the ids alone.
bool adds_tokens(const Json& spec) { return !spec.is_null() && spec.at("type") != "ByteLevel"; }

}  // namespace

Templates make_templates(const Json& spec) {
  if (!adds_tokens(spec)) return {};
  const std::string type = spec.at("type");
  if (type == "TemplateProcessing") {
    return {read_template(spec.at("single"), spec.at("special_tokens")),
            read_template(spec.at("pair"), spec.at("special_tokens"))};
  }
  if (type == "BertProcessing" || type == "RobertaProcessing") {
    const Piece first{.id = spec.at("cls").at(1)};
    const Piece separator{.id = spec.at("sep").at(1)};
    const std::vector<Piece> single{first, {.text = 0}, separator};
    if (type == "RobertaProcessing")
      return {single, {first, {.text = 0}, separator, separator, {.text = 1}, separator}};
    return {single, {first, {.text = 0}, separator, {.text = 1, .type = 1}, {.id = separator.id, .type = 1}}};
  }
  if (type != "Sequence") refuse_stage("post_processor", type);
  const Json& steps = spec.at("processors");
  if (std::count_if(steps.begin(), steps.end(), adds_tokens) > 1)
    refuse_stage("post_processor", "Sequence of templates");
  const auto step = std::find_if(steps.begin(), steps.end(), adds_tokens);
  return step == steps.end() ? Templates() : make_templates(*step);
}

}  // namespace shardrun::data
