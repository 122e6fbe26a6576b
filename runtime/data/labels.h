#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/data/formats/records.h"
#include "runtime/data/model_facts.h"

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

  /// A row's label. A regression may have as many as it has rows, so after a while new numbers are not kept
  /// here: then `index` is -1.
  struct Reference {
    std::int32_t index = -1;
    float quantity = 0;
  };

  /// With `quantities`, whole numbers are known not to be classes.
  explicit Labels(bool quantities) : quantities_(quantities) {}

  Reference add(const Record& record, const std::string& column);
  /// Later labels are not those of training rows.
  void end_training() { trained_ = labels_.size(); }

  /// Classification or regression.
  config::Task infer_task(const ModelFacts& model) const;
  /// The value of each label.
  std::vector<float> targets() const;
  /// With `integers_are_ids`, as for ready rows, integer labels are never renumbered. Without any
  /// labels, the classes are the model's.
  Classes classes(const ModelFacts& model, bool integers_are_ids, const Notify& notify) const;

 private:
  bool quantities_;
  std::vector<Label> labels_;
  std::unordered_map<std::string, std::int32_t> index_;
  std::size_t trained_ = 0;
  /// The quantities that are kept, without a decimal comma and with one.
  std::array<std::int64_t, 2> kept_{};
  std::int64_t unkept_rows_ = 0;
};

}  // namespace shardrun::data
