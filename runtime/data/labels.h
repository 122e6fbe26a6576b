#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/data/classes.h"
#include "runtime/data/formats/records.h"
#include "runtime/data/model_facts.h"

namespace shardrun::data {

/// The names that files give the classes 0, 1 and so on of a column, as a ClassLabel of `datasets` does.
class DeclaredClasses {
 public:
  /// Throws InputError if the record's file has other names than an earlier one.
  void read(const Record& record, const std::string& column);
  const std::vector<std::string>& names() const { return names_; }

 private:
  /// Record::features of the last file that had any.
  std::shared_ptr<const std::string> features_;
  std::vector<std::string> names_;
};

/// The distinct labels of a job's files. What they mean is known only once all have been seen.
class Labels {
 public:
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
  void end_training() { in_training_ = labels_.empty(); }

  /// Classification or regression.
  config::Task infer_task(const ModelFacts& model, bool trains) const;
  /// The value of each label.
  std::vector<float> targets(bool task_given) const;
  Classes classes(ClassOptions options, const Notify& notify) const;

 private:
  bool quantities_;
  std::vector<Label> labels_;
  std::unordered_map<std::string, std::int32_t> index_;
  bool in_training_ = true;
  DeclaredClasses declared_;
  /// The quantities that are kept, without a decimal comma and with one, and then by their sign.
  std::array<std::array<std::int64_t, 2>, 2> kept_{};
  std::int64_t unkept_rows_ = 0;
};

}  // namespace shardrun::data
