#include <set>
#include <stdexcept>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "runtime/config/hyperparameters.h"
#include "tests/config/fixture.h"

// Most of these go through all the files in kernels/optimizers, so they test a new one too.
namespace shardrun::config {
namespace {

using kernels::Hyperparameter;
using kernels::Optimizer;

class EveryOptimizer : public JobFixture {
 protected:
  OptimizerConfig from_deepspeed(const std::string& type, const std::string& params = "") {
    write_job(fmt::format("deepspeed: {{optimizer: {{type: '{}', params: {{{}}}}}}}", type, params));
    return job().engine.optimizer;
  }
};

TEST(OptimizerKind, EachNameStandsForItsFile) {
  EXPECT_EQ(optimizer_of(OptimizerKind::kAdam).name, "Adam");
  EXPECT_EQ(optimizer_of(OptimizerKind::kLamb).name, "Lamb");
  EXPECT_EQ(optimizer_of(OptimizerKind::kLion).name, "Lion");
  EXPECT_EQ(optimizer_of(OptimizerKind::kAdagrad).name, "Adagrad");
  EXPECT_EQ(optimizer_of(OptimizerKind::kSgd).name, "SGD");
}

TEST_F(EveryOptimizer, IsChosenByEachOfTheTrainersNames) {
  for (const Optimizer& optimizer : kernels::optimizers()) {
    for (const std::string& name : split(optimizer.optim_names)) {
      const OptimizerConfig config = job("--learning_rate 0.25 --optim " + name).engine.optimizer;
      EXPECT_EQ(optimizer_of(config.kind).name, optimizer.name);
      EXPECT_EQ(config.get("lr"), 0.25);
    }
  }
}

TEST_F(EveryOptimizer, HasItsOwnDefaultsInADeepSpeedFile) {
  for (const Optimizer& optimizer : kernels::optimizers()) {
    for (const std::string& type : split(optimizer.deepspeed_types)) {
      const OptimizerConfig config = from_deepspeed(type);
      EXPECT_EQ(optimizer_of(config.kind).name, optimizer.name);
      for (const Hyperparameter& one : optimizer.hyperparameters) {
        EXPECT_EQ(config.get(one.name), one.fallback) << type << ' ' << one.name;
      }
    }
  }
}

TEST_F(EveryOptimizer, KeepsEachHyperparameterApart) {
  for (int kind = 0; kind < std::ssize(kernels::optimizers()); ++kind) {
    const OptimizerConfig defaults = defaults_of(static_cast<OptimizerKind>(kind));
    const std::vector<Hyperparameter>& all = optimizer_of(defaults.kind).hyperparameters;
    for (const Hyperparameter& changed : all) {
      OptimizerConfig config = defaults;
      const double other = changed.fallback == 0 ? 1 : 0;
      config.set(changed.name, other);
      for (const Hyperparameter& one : all) {
        EXPECT_EQ(config.get(one.name), &one == &changed ? other : one.fallback) << one.name;
      }
    }
    EXPECT_THROW(defaults.get("learning_speed"), std::invalid_argument);
  }
}

TEST_F(EveryOptimizer, ReadsTheHyperparametersThatItDeclaresAndNoOthers) {
  for (const Optimizer& optimizer : kernels::optimizers()) {
    std::set<std::string> read;
    for (const double value : {0.0, 0.5}) {
      const auto record = [&](std::string_view name) {
        read.emplace(name);
        return value;
      };
      optimizer.rule(record, {.count = 2});
      if (optimizer.conflict != nullptr) optimizer.conflict(record);
    }
    std::set<std::string> declared;
    for (const Hyperparameter& one : optimizer.hyperparameters) declared.emplace(one.name);
    EXPECT_EQ(read, declared) << optimizer.name;
    EXPECT_EQ(declared.contains("beta1"), declared.contains("beta2")) << optimizer.name;
  }
}

TEST_F(EveryOptimizer, QuotesTheValuesThatConflict) {
  EXPECT_THAT([&] { from_deepspeed("Lamb", "min_coeff: 20"); },
              testing::ThrowsMessage<InputError>(
                  testing::ContainsRegex("min_coeff in .* is 20, but .*max_coeff is 10, which is less")));
}

}  // namespace
}  // namespace shardrun::config
