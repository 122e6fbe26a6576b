#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/data/dataset.h"
#include "runtime/data/formats/records.h"

namespace shardrun::data {

/// The distinct labels of a job's files. What they mean is known only once all have been seen.
class Labels {
 public:
  struct Label {
    std::string text;
    /// Set when the text is a finite number.
    std::optional<double> number;
    Place first_seen;
    std::int64_t rows = 0;
  };

  struct Classes {
    std::vector<std::string> names;
    /// The class of each label.
    std::vector<std::int32_t> ids;
  };

  /// Returns the label's index.
  std::int32_t add(const Record& record, const std::string& column);

  /// Classification or regression.
  config::Task infer_task(const ModelFacts& model) const;
  /// The value of each label.
  std::vector<float> targets() const;
  /// With `integers_are_ids`, as for ready rows, integer labels are never renumbered.
  Classes classes(const ModelFacts& model, bool integers_are_ids, const Notify& notify) const;

 private:
  std::vector<Label> labels_;
  std::unordered_map<std::string, std::int32_t> index_;
};

}  // namespace shardrun::data
