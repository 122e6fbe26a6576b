#include "runtime/config/keys.h"

#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/base/text.h"

namespace shardrun::config {
namespace {

std::string block_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

std::string leaf_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

std::string describe_range(const Type& type) {
  const bool bounded = std::isfinite(type.max);
  if (!std::isfinite(type.min)) return "";
  if (type.excludes_min) {
    return fmt::format(" above {}{}", type.min, bounded ? fmt::format(", up to {}", type.max) : "");
  }
  if (!bounded) return fmt::format(" of {} or more", type.min);
  return fmt::format(" from {} to {}{:g}", type.min, type.excludes_max ? "below " : "", type.max);
}

}  // namespace

void KeyTable::group(std::string_view heading, Rerun rerun) {
  group_ = heading;
  rerun_ = rerun;
}

void KeyTable::enter(std::string_view block) {
  prefix_.clear();
  if (block.empty()) return;
  if (find(std::string(block)) == nullptr) add(block, {.type = {Shape::kBlock}});
  prefix_ = fmt::format("{}.", block);
}

void KeyTable::harmless(std::string_view names, const Type& type, std::string_view reason) {
  add(names, {.key_class = KeyClass::kHarmless, .type = type, .description = reason});
}

void KeyTable::unsupported(std::string_view names, std::string_view neutral, std::string_view reason) {
  add(names, {.key_class = KeyClass::kUnsupported, .fallback = neutral, .description = reason});
}

void KeyTable::alias(std::string_view spelling, std::string_view name) {
  aliases_[prefix_ + std::string(spelling)] = prefix_ + std::string(name);
}

void KeyTable::apply(const Key& key, Also also) {
  for (const std::string& spelling : split(also.spellings)) alias(spelling, leaf_of(key.name));
}

void KeyTable::apply(const Key& key, const Peer& peer) {
  positions_[peer.name] = keys_.size();
  keys_.push_back({.name = peer.name,
                   .type = key.type,
                   .fallback = peer.fallback,
                   .rerun = key.rerun,
                   .job_key = key.name});
}

void KeyTable::add(std::string_view names, Key key) {
  key.group = group_;
  key.rerun = rerun_;
  for (const std::string& name : split(names)) {
    key.name = prefix_ + name;
    positions_[key.name] = keys_.size();
    keys_.push_back(key);
  }
}

const Key* KeyTable::find(const std::string& name) const {
  const auto alias = aliases_.find(name);
  const auto position = positions_.find(alias == aliases_.end() ? name : alias->second);
  return position == positions_.end() ? nullptr : &keys_[position->second];
}

std::string KeyTable::nearest_to(const std::string& name) const {
  const std::string block = block_of(name);
  const std::string document = name.substr(0, name.find('.') + 1);
  std::vector<std::string> siblings;
  std::string elsewhere;
  for (const Key& key : keys_) {
    if (block_of(key.name) == block) siblings.push_back(leaf_of(key.name));
    if (elsewhere.empty() && key.name.starts_with(document) && key.key_class == KeyClass::kHonoured &&
        leaf_of(key.name) == leaf_of(name)) {
      elsewhere = key.name;
    }
  }
  // A right name in the wrong block is a likelier mistake than a wrong name.
  if (!elsewhere.empty() && !block.empty()) return elsewhere;
  for (const auto& alias : aliases_) {
    if (block_of(alias.first) == block) siblings.push_back(leaf_of(alias.first));
  }
  const std::optional<std::string> leaf = close_match(leaf_of(name), siblings);
  return leaf ? block + *leaf : "";
}

const KeyTable& key_table() {
  static const KeyTable table = [] {
    KeyTable keys;
    add_job_keys(keys);
    add_deepspeed_keys(keys);
    add_accelerate_keys(keys);
    return keys;
  }();
  return table;
}

std::string name_of(Task task) {
  return split(key_table().find("task")->type.choices).at(static_cast<int>(task));
}

std::string name_of(Precision precision) {
  return split(key_table().find("export_dtype")->type.choices).at(static_cast<int>(precision));
}

std::string describe(const Type& type) {
  static const std::map<Shape, std::string> kNouns = {{Shape::kAny, "any value"},
                                                      {Shape::kBoolean, "true or false"},
                                                      {Shape::kInteger, "an integer"},
                                                      {Shape::kNumber, "a number"},
                                                      {Shape::kPair, "two numbers"},
                                                      {Shape::kText, "text"},
                                                      {Shape::kPath, "a path"},
                                                      {Shape::kFiles, "a path, a pattern or a list of them"},
                                                      {Shape::kModel, "a folder or a hub id"},
                                                      {Shape::kList, "names divided by commas"},
                                                      {Shape::kChoice, "one of "},
                                                      {Shape::kChoices, "any of "},
                                                      {Shape::kBlock, "an object"},
                                                      {Shape::kDocument, "an object or the path of a file"}};
  return fmt::format("{}{}{}", kNouns.at(type.shape), describe_range(type),
                     fmt::join(split(type.choices), ", "));
}

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  while (!text.empty()) {
    const std::string_view piece = text.substr(0, text.find_first_of(separators));
    text.remove_prefix(std::min(text.size(), piece.size() + 1));
    const std::size_t first = piece.find_first_not_of(' ');
    if (first != std::string_view::npos) {
      pieces.emplace_back(piece.substr(first, piece.find_last_not_of(' ') + 1 - first));
    }
  }
  return pieces;
}

}  // namespace shardrun::config
