#include "runtime/data/scores/entities.h"

#include <algorithm>
#include <string_view>

#include "runtime/data/unicode.h"

namespace shardrun::data {

EntityFinder::EntityFinder(const std::vector<std::string>& class_names) {
  for (const std::string& name : class_names) {
    std::size_t after_role = 0;
    if (!name.empty()) next_character(name, after_role);
    const std::size_t dash = name.find('-', after_role);
    std::string type = name.substr(dash != std::string::npos ? dash + 1 : after_role);
    if (type.empty()) type = types_[0];
    const std::size_t index = std::ranges::find(types_, type) - types_.begin();
    if (index == types_.size()) types_.push_back(type);
    tags_.push_back({name[0], index});
  }
}

std::vector<EntityFinder::Entity> EntityFinder::find(std::span<const std::int64_t> classes) const {
  const auto is = [](Tag tag, std::string_view roles) {
    return roles.find(tag.role) != std::string_view::npos;
  };
  std::vector<Entity> entities;
  Tag last;
  std::size_t begin = 0;
  for (std::size_t at = 0; at <= classes.size(); ++at) {
    const Tag tag = at < classes.size() ? tags_.at(classes[at]) : Tag();
    const bool changes = tag.type != last.type;
    if (is(last, "ES") || (is(last, "BI") && is(tag, "BSO")) || (changes && !is(last, "O.")))
      entities.push_back({last.type, begin, at});
    if (is(tag, "BS") || (is(tag, "EI") && is(last, "ESO")) || (changes && !is(tag, "O."))) begin = at;
    last = tag;
  }
  return entities;
}

}  // namespace shardrun::data
