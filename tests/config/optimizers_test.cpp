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

TEST_F(EveryOptimizer, MuonHasARateForItsMatricesAndOneForTheRest) {
  const auto rates = [](const OptimizerConfig& muon) {
    return std::vector{muon.learning_rate * muon.get("muon_lr_factor"),
                       muon.learning_rate * muon.get("adam_lr_factor")};
  };
  const auto are = [](double matrices, double rest) {
    return testing::ElementsAre(testing::DoubleEq(matrices), testing::DoubleEq(rest));
  };
  EXPECT_THAT(rates(job("--optim muon").engine.optimizer), are(5e-5, 5e-5));
  EXPECT_THAT(rates(job("--optim muon --optim_args muon_lr=0.01").engine.optimizer), are(0.01, 5e-5));
  EXPECT_THAT(rates(from_deepspeed("Muon")), are(0.02, 3e-4));
  EXPECT_THAT(rates(from_deepspeed("Muon", "lr: 0.001")), are(0.001, 0.001));
  EXPECT_THAT(rates(from_deepspeed("Muon", "muon_lr: 0.01, adam_lr: 0.002")), are(0.01, 0.002));
}

TEST_F(EveryOptimizer, MuonRefusesWhatItCannotUse) {
  for (const std::string setting : {"ns_steps=2.5", "momentum=1", "adjust_lr_fn=rms", "dampening=0.1"}) {
    EXPECT_THAT([&] { job("--optim muon --optim_args " + setting); },
                testing::ThrowsMessage<InputError>(testing::HasSubstr(setting.substr(0, setting.find('=')))));
  }
}

TEST_F(EveryOptimizer, SumsAreBf16UnaskedOnlyWhereNothingIsAdded) {
  const std::string one_batch = " --per_device_train_batch_size 4 --global_batch_size 4";
  EXPECT_TRUE(job("--bf16 --optim adamw_8bit" + one_batch).engine.zero.bf16_sums);
  EXPECT_FALSE(job("--bf16 --optim adamw_8bit --gradient_accumulation_steps 2").engine.zero.bf16_sums);
  EXPECT_FALSE(job("--bf16 --optim adamw_8bit --gradient_sums fp32" + one_batch).engine.zero.bf16_sums);
  EXPECT_FALSE(job("--bf16" + one_batch).engine.zero.bf16_sums);
  EXPECT_FALSE(job("--optim adamw_8bit" + one_batch).engine.zero.bf16_sums);
  EXPECT_THROW(job("--gradient_sums bf16"), InputError);
}

}  // namespace
}  // namespace shardrun::config
