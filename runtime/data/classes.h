#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/data/label_checks.h"
#include "runtime/data/model_facts.h"

namespace shardrun::data {

struct Classes {
  std::vector<std::string> names;
  /// The class of each label.
  std::vector<std::int32_t> ids;
};

struct ClassOptions {
  const ModelFacts& model;
  bool trains = true;
  /// Integer labels are never renumbered. That is set for rows that came already tokenised.
  bool integers_are_ids = false;
  /// The job says that the labels are classes.
  bool task_given = false;
  /// The names that the files give the classes 0, 1 and so on, if they give any.
  std::vector<std::string> declared;
};

/// Fits the labels to the model's head, or makes new classes of them, and says which they are. Without any
/// labels, the classes are the model's. Throws InputError.
Classes find_classes(const std::vector<Label>& labels, const ClassOptions& options, const Notify& notify);

/// The names of the classes in config.json, by id. Empty if it has fewer than two. Throws InputError.
std::vector<std::string> class_names_of(const ModelFacts& model);

/// A classifier whose config.json has only LABEL_0 and so on, so that the training data must name its
/// classes.
bool has_unnamed_classes(const ModelFacts& model);

}  // namespace shardrun::data
