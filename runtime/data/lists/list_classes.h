#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/data/labels.h"
#include "runtime/data/request.h"

namespace shardrun::data {

/// The distinct items of the rows' lists of labels. Their classes are known only once all have been seen.
class ListedLabels {
 public:
  /// Returns the index of each item. It is safe from several threads, so indices differ between runs.
  std::vector<std::int32_t> add(const Record& record, const std::string& column,
                                std::span<const std::string> items, bool training);

  const std::vector<Label>& all() const { return labels_; }
  /// The model's classes if the labels are among them, or else new ones. It says which. Throws InputError.
  Classes classes(const Request& request, config::Task task, bool integers_are_ids,
                  const Notify& notify) const;

 private:
  std::mutex mutex_;
  std::vector<Label> labels_;
  std::unordered_map<std::string, std::int32_t> index_;
  DeclaredClasses declared_;
};

/// The names of `count` classes that the rows do not name. Throws InputError if the model has another number.
std::vector<std::string> names_for_vectors(const ModelFacts& model, std::size_t count, const Notify& notify);

}  // namespace shardrun::data
