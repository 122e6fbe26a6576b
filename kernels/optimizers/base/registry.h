#pragma once

#include <string>
#include <vector>

#include "kernels/optimizers/base/optimizer.h"
#include "kernels/optimizers/base/rule.h"

namespace shardrun::kernels {

/// An optimizer's file as the rest of the program sees it, without its formula.
struct Optimizer : Description {
  /// Those that are kept under these hyperparameters.
  std::vector<std::string> (*moment_names)(const Hyperparameters&);
  std::function<Rule(const Hyperparameters&, const Step&)> rule;

  /// Throws std::invalid_argument if it has none of that name.
  const Hyperparameter& hyperparameter(std::string_view wanted) const;
};

/// One for each file in kernels/optimizers. A config::OptimizerKind is a position in it.
const std::vector<Optimizer>& optimizers();

/// Two steps of each optimizer, for checking the kernels: one with its defaults, and one with no value at 0.
std::vector<Rule> sample_rules();

}  // namespace shardrun::kernels
