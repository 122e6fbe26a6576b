#include <sstream>
#include <utility>

#include <nlohmann/json.hpp>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include "runtime/base/error.h"
#include "runtime/config/syntax.h"

namespace shardrun::config {
namespace {

using Json = nlohmann::json;

/// Anchors let a small file stand for a huge or endless tree, so the copy has a budget of its own.
class Converter {
 public:
  explicit Converter(const std::string& name) : name_(name) {}

  Json convert(const YAML::Node& node, int depth) {
    if (depth > kMaxDepth) throw InputError("{} has values nested more than {} deep", name_, kMaxDepth);
    bytes_ += 16 + node.Scalar().size();
    if (bytes_ > kMaxFileBytes) {
      throw InputError("{} expands to more than 1 MiB, the limit for a settings file", name_);
    }
    if (node.IsScalar()) return node.Scalar();
    if (node.IsMap()) return convert_map(node, depth);
    if (!node.IsSequence()) return nullptr;
    Json items = Json::array();
    for (const YAML::Node& item : node) items.push_back(convert(item, depth + 1));
    return items;
  }

 private:
  Json convert_map(const YAML::Node& node, int depth) {
    Json members = Json::object();
    for (const auto& member : node) {
      const auto key = member.first.as<std::string>();
      bytes_ += key.size();
      if (members.contains(key)) {
        throw InputError("{}, line {}: the key {} appears twice; keep one", name_,
                         member.first.Mark().line + 1, key);
      }
      members[key] = convert(member.second, depth + 1);
    }
    return members;
  }

  const std::string& name_;
  std::size_t bytes_ = 0;
};

/// Counts the documents that are not empty.
class Documents final : public YAML::EventHandler {
 public:
  /// Not LoadAll, which after a stray comma finds empty documents until memory runs out.
  static int count(const std::string& text) {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    Documents documents;
    for (int before = -1; parser.HandleNextDocument(documents); before = documents.start_.pos) {
      if (documents.start_.pos == before)
        throw YAML::ParserException(documents.start_, "unexpected character");
    }
    return documents.count_;
  }

 private:
  using Mark = const YAML::Mark&;
  using Text = const std::string&;
  using Style = YAML::EmitterStyle::value;

  void OnDocumentStart(Mark mark) override { start_ = mark; }
  void OnDocumentEnd() override { count_ += std::exchange(filled_, false) ? 1 : 0; }
  void OnNull(Mark, YAML::anchor_t) override {}
  void OnAlias(Mark, YAML::anchor_t) override {}
  void OnScalar(Mark, Text, YAML::anchor_t, Text) override { filled_ = true; }
  void OnSequenceStart(Mark, Text, YAML::anchor_t, Style) override { filled_ = true; }
  void OnSequenceEnd() override {}
  void OnMapStart(Mark, Text, YAML::anchor_t, Style) override { filled_ = true; }
  void OnMapEnd() override {}

  YAML::Mark start_;
  bool filled_ = false;
  int count_ = 0;
};

}  // namespace

Json parse_yaml(const std::string& text, const std::string& name) {
  try {
    const YAML::Node document = Documents::count(text) == 1 ? YAML::Load(text) : YAML::Node();
    if (!document.IsMap()) {
      throw InputError("{} should hold one YAML mapping, as `accelerate config` writes", name);
    }
    return Converter(name).convert(document, 0);
  } catch (const YAML::Exception& error) {
    throw InputError("{}, line {}: this is not valid YAML: {}", name, error.mark.line + 1, error.msg);
  }
}

}  // namespace shardrun::config
