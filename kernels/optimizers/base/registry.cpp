#include "kernels/optimizers/base/registry.h"

#include <stdexcept>
#include <type_traits>

#include "kernels/optimizers/base/formulas.h"

namespace shardrun::kernels {
namespace {

template <typename Formula>
int moment_count(const Hyperparameters& value) {
  if constexpr (MayDropAMoment<Formula>) return kMomentCount<Formula> - !Formula::keeps_last_moment(value);
  return kMomentCount<Formula>;
}

template <typename Formula>
std::vector<std::string> moment_names(const Hyperparameters& value) {
  std::vector<std::string> names(moment_count<Formula>(value));
  std::size_t start = 0;
  for (std::string& name : names) {
    name = Formula::kMoments.substr(start, Formula::kMoments.find(' ', start) - start);
    start += name.size() + 1;
  }
  return names;
}

template <typename Formula>
Rule rule_of(int position, const Hyperparameters& value, const Step& step) {
  static_assert(std::is_trivially_copyable_v<Formula> && sizeof(Formula) <= sizeof(Rule::coefficients),
                "an optimizer's data members must be plain numbers that fit in Rule::coefficients");
  static_assert(kMomentCount<Formula> <= Rule::kMaxMoments);
  Formula formula{};
  formula.prepare(value, step);
  Rule rule{position, moment_count<Formula>(value), step.gradient_scale};
  std::memcpy(rule.coefficients, &formula, sizeof(formula));
  return rule;
}

}  // namespace

const Hyperparameter& Optimizer::hyperparameter(std::string_view wanted) const {
  const auto found = std::ranges::find(hyperparameters, wanted, &Hyperparameter::name);
  if (found != hyperparameters.end()) return *found;
  throw std::invalid_argument(std::string(name) + " has no hyperparameter " + std::string(wanted));
}

const std::vector<Optimizer>& optimizers() {
  static const std::vector<Optimizer> all = [] {
    std::vector<Optimizer> found;
    for_each_formula([&]<typename Formula>(Formula) {
      found.push_back(
          {Formula::describe(), moment_names<Formula>, std::bind_front(rule_of<Formula>, found.size())});
    });
    return found;
  }();
  return all;
}

std::vector<Rule> sample_rules() {
  const Step step{.count = 2, .gradient_scale = 0.3F};
  std::vector<Rule> rules;
  for (const Optimizer& optimizer : optimizers()) {
    rules.push_back(optimizer.rule([&](auto name) { return optimizer.hyperparameter(name).fallback; }, step));
    rules.push_back(optimizer.rule([](auto) { return 0.3; }, step));
  }
  return rules;
}

}  // namespace shardrun::kernels
