#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace shardrun::data {

/// Finds the entities in a row of tags such as B-PER and I-PER, as the CoNLL script and seqeval's default
/// mode do. That takes IOB1, IOB2, IOE and IOBES, and an I-PER after an O starts an entity.
class EntityFinder {
 public:
  struct Entity {
    /// An index into types().
    std::size_t type = 0;
    std::size_t begin = 0;
    std::size_t end = 0;

    auto operator<=>(const Entity&) const = default;
  };

  explicit EntityFinder(const std::vector<std::string>& class_names);

  /// Such as PER. The first is "_", that of a tag without one.
  const std::vector<std::string>& types() const { return types_; }
  std::vector<Entity> find(std::span<const std::int64_t> classes) const;

 private:
  struct Tag {
    char role = 'O';
    std::size_t type = 0;
  };

  std::vector<std::string> types_{"_"};
  std::vector<Tag> tags_;
};

}  // namespace shardrun::data
