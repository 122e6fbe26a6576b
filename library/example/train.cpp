// Trains a GRU to add up a sequence, at stage 3, and continues from its checkpoint when it is run again:
//   shardrun run --nproc_per_node 2 ./train FOLDER STEPS

#include <iostream>
#include <string>

#include <shardrun/engine.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>
#include <torch/utils.h>

namespace {

struct Adder : torch::nn::Module {
  torch::nn::GRU gru = register_module("gru", torch::nn::GRU(torch::nn::GRUOptions(4, 32).batch_first(true)));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(32, 4));

  torch::Tensor forward(const torch::Tensor& sequences) { return head(std::get<1>(gru(sequences))[0]); }
};

constexpr const char* kConfig = R"({
  "train_batch_size": 48,
  "gradient_accumulation_steps": 1,
  "gradient_clipping": 1,
  "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
  "zero_optimization": {"stage": 3}
})";

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: train FOLDER STEPS\n";
    return 2;
  }
  const shardrun::World& world = shardrun::join();
  torch::manual_seed(0);
  Adder model;
  shardrun::Engine engine(model, shardrun::Config(kConfig));
  engine.load_checkpoint(argv[1]);

  while (engine.steps() < std::stoi(argv[2])) {
    torch::manual_seed(engine.steps());
    const torch::Tensor batch = engine.cast(torch::randn({48, 6, 4}).chunk(world.size)[world.rank]);
    engine.backward(torch::mse_loss(model.forward(batch), batch.sum(1)));
    const double norm = engine.step()->grad_norm;
    if (world.rank == 0) std::cout << "step " << engine.steps() << ": gradient norm " << norm << '\n';
  }
  engine.save_checkpoint(argv[1]);
}
