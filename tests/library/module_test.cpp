// A torch::nn::Module under the public engine, in a job of one rank.

#include <atomic>
#include <future>
#include <thread>

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include "shardrun/engine.h"

namespace shardrun {
namespace {

struct Model : torch::nn::Module {
  torch::nn::Linear first = register_module("first", torch::nn::Linear(16, 16));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(16, 16));
  at::Tensor table = register_buffer("table", at::rand({16}));

  at::Tensor forward(const at::Tensor& inputs) { return second(first(inputs).tanh() + table); }
};

Config bf16_at(int stage) {
  return Config(fmt::format(
      R"({{"train_batch_size": 4, "gradient_accumulation_steps": 1, "bf16": {{"enabled": true}},
           "optimizer": {{"type": "SGD", "params": {{"lr": 0.1}}}}, "zero_optimization": {{"stage": {}}}}})",
      stage));
}

void train(Engine& engine, Model& model) {
  for (int step = 0; step < 20; ++step) {
    engine.backward(at::mse_loss(model.forward(at::eye(4, 16)), at::ones({4, 16})));
    engine.step();
  }
}

class ModuleTest : public testing::TestWithParam<int> {};

TEST_P(ModuleTest, BuffersKeepTheirValues) {
  Model model;
  const at::Tensor table = model.table.clone();
  Engine engine(model, bf16_at(GetParam()));
  train(engine, model);
  EXPECT_EQ(model.table.scalar_type(), at::kFloat);
  EXPECT_TRUE(model.table.equal(table));
  engine.close();
}

TEST_P(ModuleTest, AThreadThatIsOlderThanTheEngineWritesAParameter) {
  Model model;
  std::promise<void> made;
  std::thread writer([&] {
    made.get_future().wait();
    model.first->bias.data().fill_(3);
  });
  Engine engine(model, bf16_at(GetParam()));
  made.set_value();
  writer.join();
  EXPECT_TRUE(engine.read(model.first->bias).equal(at::full({16}, 3.0F)));
  engine.close();
}

TEST_P(ModuleTest, OneThreadTrainsWhileAnotherReads) {
  torch::manual_seed(0);
  Model alone;
  torch::manual_seed(0);
  Model model;
  Engine reference(alone, bf16_at(GetParam()));
  train(reference, alone);

  Engine engine(model, bf16_at(GetParam()));
  std::atomic<bool> done = false;
  std::thread trainer([&] {
    train(engine, model);
    done = true;
  });
  while (!done) EXPECT_TRUE(model.second->weight.isfinite().all().item<bool>());
  trainer.join();
  EXPECT_TRUE(engine.read(model.first->weight).equal(reference.read(alone.first->weight)));
  engine.close();
  reference.close();
}

INSTANTIATE_TEST_SUITE_P(Stages, ModuleTest, testing::Values(1, 3));

}  // namespace
}  // namespace shardrun
