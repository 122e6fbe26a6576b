#include "runtime/zero/engine.h"

#include <atomic>
#include <cmath>
#include <future>
#include <map>
#include <set>

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gru.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/custom_function.h>

#include "runtime/base/error.h"
#include "runtime/comm/connect.h"
#include "runtime/comm/memory_store.h"
#include "runtime/memory/cpu_allocator.h"
#include "runtime/zero/dispatch/interceptor.h"
#include "runtime/zero/dispatch/managed_storage.h"
#include "runtime/zero/dispatch/pointer_guard.h"

namespace shardrun::zero {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Tensors = std::map<std::string, at::Tensor>;
using Names = std::set<std::string>;
using LossFunction = std::function<at::Tensor(Tensors& weights, int rank, int pass)>;

const std::vector<ParameterShape> kShapes{{"in", {13, 13}},      {"scalar", {}},        {"expert0", {13, 13}},
                                          {"expert1", {13, 13}}, {"expert2", {13, 13}}, {"empty", {0, 13}},
                                          {"unused", {200}},     {"w_ih", {39, 13}},    {"w_hh", {39, 13}},
                                          {"b_ih", {39}},        {"b_hh", {39}},        {"out", {13}}};

at::Tensor pattern(at::IntArrayRef shape, double phase) {
  return at::arange(c10::multiply_integers(shape), at::kFloat).mul(0.7).add(phase).sin().mul(0.3).view(shape);
}

Tensors initial_weights() {
  Tensors weights;
  for (const auto& [name, shape] : kShapes)
    weights[name] = pattern(shape, static_cast<double>(weights.size()));
  return weights;
}

/// Each rank takes another expert, another number of times; rank 1 sits out every third pass.
at::Tensor diverging_loss(Tensors& w, int rank, int pass) {
  if (rank == 1 && pass % 3 == 2) return {};
  at::Tensor x =
      pattern({2, 5, 13}, rank + 10 * pass).to(w["in"].dtype()).matmul(w["in"]).mul(w["scalar"].add(1));
  for (int depth = 0; depth <= rank; ++depth)
    x = x.matmul(w[fmt::format("expert{}", (rank + pass) % 3)]).tanh();
  if ((rank + pass) % 2 == 0) {
    x = std::get<0>(at::gru(x, at::zeros({1, 2, 13}, x.options()),
                            {w["w_ih"], w["w_hh"], w["b_ih"], w["b_hh"]},
                            /*has_biases=*/true, 1, 0, /*train=*/true, /*bidirectional=*/false, true));
  }
  return x.matmul(w["in"].t()).matmul(w["out"]).add(1).square().sum().add(w["empty"].sum());
}

/// One rank's engine over the parameters above.
struct Rank {
  Rank(const config::EngineConfig& config, comm::Collectives& collectives, const Names& frozen)
      : index(collectives.rank()) {
    const c10::ScalarType dtype = compute_type(config.precision);
    std::vector<Parameter> parameters;
    parameters.reserve(kShapes.size());
    for (const auto& [name, shape] : kShapes) {
      parameters.push_back(
          {name, weights[name] = at::empty(shape, dtype).requires_grad_(!frozen.contains(name))});
    }
    engine.emplace(std::move(parameters), config, collectives, c10::kCPU);
    engine->load_state(
        [initial = initial_weights()](const StateRange& range, std::span<float> out) {
          std::copy_n(initial.at(range.parameter).const_data_ptr<float>() + range.begin, range.numel,
                      out.data());
        },
        /*with_moments=*/false, ignore_progress);
  }

  int index;
  Tensors weights;
  std::optional<Engine> engine;
};

/// Runs `body` on ranks that are threads, and returns the masters that they end with.
Tensors run_ranks(int world_size, const config::EngineConfig& config, const std::function<void(Rank&)>& body,
                  const Names& frozen = {}) {
  at::set_num_threads(1);
  comm::MemoryStore store;
  Tensors masters;
  for (const auto& [name, shape] : kShapes) masters[name] = at::zeros(shape, at::kFloat);
  std::vector<std::future<void>> threads(world_size);
  for (int index = 0; index < world_size; ++index) {
    threads[index] = std::async(std::launch::async, [&, index] {
      const auto collectives = comm::connect(store, {.rank = index, .world_size = world_size});
      Rank rank(config, *collectives, frozen);
      body(rank);
      for (const StateRange& range : rank.engine->owned_state()) {
        if (range.slot != kMasterSlot) continue;
        float* first = masters.at(range.parameter).data_ptr<float>() + range.begin;
        rank.engine->read_state(range, std::span(first, range.numel));
      }
      std::int64_t nothing = 0;
      collectives->all_reduce(std::span(&nothing, 1), comm::Reduction::kSum);
    });
  }
  for (auto& thread : threads) thread.get();
  return masters;
}

void train(Rank& rank, const config::EngineConfig& config, const LossFunction& loss, int steps, int passes) {
  for (int pass = 0; pass < steps * passes; ++pass) {
    const bool last = pass % passes == passes - 1;
    rank.engine->backward(loss(rank.weights, rank.index, pass), 0.1, last);
    if (last) {
      EXPECT_FALSE(rank.engine->step(std::span(&config.optimizer, 1)).skipped);
    }
  }
}

/// SGD with weight decay on every rank's losses, in one place, with autograd alone.
Tensors plain_sgd(const config::OptimizerConfig& sgd, const LossFunction& loss, int world_size, int steps,
                  int passes) {
  Tensors weights = initial_weights();
  for (int step = 0; step < steps; ++step) {
    for (auto& [name, weight] : weights) weight = weight.detach().requires_grad_();
    for (int i = 0; i < passes * world_size; ++i) {
      const at::Tensor value = loss(weights, i % world_size, step * passes + i / world_size);
      if (value.defined()) value.mul(0.1).backward();
    }
    for (auto& [name, weight] : weights) {
      if (weight.grad().defined())
        weight = weight.sub(weight.grad().add(weight, sgd.weight_decay), sgd.learning_rate);
    }
  }
  return weights;
}

/// Compares what training changed, so that the weights' own size hides nothing.
void expect_same_update(const Tensors& actual, const Tensors& expected) {
  for (const auto& [name, initial] : initial_weights()) {
    const auto update = expected.at(name).sub(initial).norm().item<double>();
    EXPECT_LE(actual.at(name).sub(expected.at(name)).norm().item<double>(), 1e-4 * update) << name;
  }
}

struct Sharding {
  int stage;
  std::int64_t max_unit_numel;
  std::int64_t max_live_numel;
};

class EveryStage : public testing::TestWithParam<Sharding> {
 protected:
  config::EngineConfig config{
      .zero = {.stage = GetParam().stage,
               .max_unit_numel = GetParam().max_unit_numel,
               .max_live_numel = GetParam().max_live_numel},
      .optimizer = {.kind = config::OptimizerKind::kSgd, .learning_rate = 0.05, .weight_decay = 0.1},
      .max_grad_norm = 0};
};

INSTANTIATE_TEST_SUITE_P(Engine, EveryStage,
                         testing::Values(Sharding{0, 400, -1}, Sharding{1, 400, -1}, Sharding{2, 400, -1},
                                         Sharding{3, 400, 1500}, Sharding{3, 0, 0}, Sharding{3, 1 << 20, -1}),
                         [](const testing::TestParamInfo<Sharding>& info) {
                           return fmt::format("Stage{}Unit{}", info.param.stage, info.param.max_unit_numel);
                         });

TEST_P(EveryStage, RanksOnDifferentPathsMatchPlainAutograd) {
  for (const int world_size : {1, 2, 3}) {
    expect_same_update(
        run_ranks(world_size, config, [&](Rank& rank) { train(rank, config, diverging_loss, 4, 2); }),
        plain_sgd(config.optimizer, diverging_loss, world_size, 4, 2));
  }
}

TEST_P(EveryStage, AGradientMayArriveTwiceInOnePass) {
  // As recomputation does: a backward pass inside the backward pass.
  const LossFunction nested = [](Tensors& w, int rank, int pass) {
    const at::Tensor x = pattern({13}, rank + pass).matmul(w["in"]);
    if (rank == 0) {
      x.register_hook([&w](const at::Tensor& /*gradient*/) {
        const c10::AutoGradMode enable(true);
        pattern({13}, 0).matmul(w["in"]).matmul(w["out"]).backward();
      });
    }
    return x.matmul(w["expert1"]).matmul(w["out"]).square();
  };
  expect_same_update(run_ranks(2, config, [&](Rank& rank) { train(rank, config, nested, 3, 2); }),
                     plain_sgd(config.optimizer, nested, 2, 3, 2));
}

/// input x weight, with the weight's gradient computed in the engine's place for it.
struct PlacedMatmul : torch::autograd::Function<PlacedMatmul> {
  static inline std::atomic<int> placed = 0;

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight) {
    context->save_for_backward({input, weight});
    return input.mm(weight);
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    at::Tensor of_weight = saved[0].t().mm(gradients[0]);
    DirectAccess* access = DirectAccess::to(saved[1]);
    if (const at::Tensor place = access != nullptr ? access->gradient_buffer() : at::Tensor();
        place.defined()) {
      of_weight = place.copy_(of_weight);
      ++placed;
    }
    return {gradients[0].mm(saved[1].t()), of_weight};
  }
};

TEST_P(EveryStage, AGradientInItsPlaceSurvivesWhateverComesBeforeItArrives) {
  // `in` is used first and last. Meanwhile rank 0 has its unit reduced, or a nested pass gives it a gradient.
  const LossFunction loss = [](Tensors& w, int rank, int pass) {
    at::Tensor x = pattern({2, 13}, rank + pass).requires_grad_();
    if (rank == 1) x = x.add(w["in"].sum(0));
    x = PlacedMatmul::apply(x, w["expert0"]).mul(w["scalar"].add(1));
    if (rank == 2) {
      x.register_hook([&w](const at::Tensor& /*gradient*/) {
        const c10::AutoGradMode enable(true);
        pattern({13}, 0).matmul(w["in"]).matmul(w["out"]).backward();
      });
      x = x.add(w["in"].sum(1));
    }
    x = PlacedMatmul::apply(PlacedMatmul::apply(x, w["expert1"]), w["expert1"]);
    return PlacedMatmul::apply(PlacedMatmul::apply(x, w["expert2"]), w["in"]).add(1).square().sum();
  };
  PlacedMatmul::placed = 0;
  expect_same_update(run_ranks(3, config, [&](Rank& rank) { train(rank, config, loss, 3, 2); }),
                     plain_sgd(config.optimizer, loss, 3, 3, 2));
  EXPECT_EQ(PlacedMatmul::placed > 0, GetParam().stage >= 2 && GetParam().max_unit_numel > 0);
}

TEST_P(EveryStage, RanksMayMakeDifferentNumbersOfPasses) {
  const LossFunction fewer_on_low_ranks = [](Tensors& w, int rank, int pass) {
    return pass % 3 <= rank ? diverging_loss(w, rank, pass) : at::Tensor();
  };
  const Tensors masters = run_ranks(3, config, [&](Rank& rank) {
    for (int step = 0; step < 3; ++step) {
      for (int pass = 3 * step; pass <= 3 * step + rank.index; ++pass) {
        rank.engine->backward(fewer_on_low_ranks(rank.weights, rank.index, pass), 0.1, pass == 1);
      }
      rank.engine->step(std::span(&config.optimizer, 1));
    }
  });
  expect_same_update(masters, plain_sgd(config.optimizer, fewer_on_low_ranks, 3, 3, 3));
}

TEST_P(EveryStage, FrozenParametersHaveNoStateButTheirWeights) {
  const LossFunction without_experts = [](Tensors& w, int rank, int pass) {
    Tensors some = w;
    for (const char* name : {"expert0", "expert2", "w_hh"}) some[name] = w[name].detach();
    return diverging_loss(some, rank, pass);
  };
  const auto body = [&](Rank& rank) {
    train(rank, config, diverging_loss, 3, 2);
    for (const StateRange& range : rank.engine->owned_state()) {
      EXPECT_TRUE(range.slot == kMasterSlot || range.parameter != "expert0");
    }
  };
  const Tensors expected = plain_sgd(config.optimizer, without_experts, 3, 3, 2);
  // A momentum that is forgotten at once leaves plain SGD, with a moment to look for.
  config.optimizer.momentum = 1e-12;
  expect_same_update(run_ranks(3, config, body, {"expert0", "expert2", "w_hh"}), expected);
}

TEST_P(EveryStage, WritesAreMergedIntoTheMasters) {
  for (const auto precision : {config::Precision::kFp32, config::Precision::kBf16}) {
    config.precision = precision;
    const Tensors masters = run_ranks(3, config, [&](Rank& rank) {
      intercept_this_thread();
      const c10::NoGradGuard no_grad;
      // Rank 2 comes late to a write that must count once.
      if (rank.index == 2) diverging_loss(rank.weights, 2, 0);
      rank.weights["out"].fill_(3).mul_(0.5);
      rank.weights["in"].narrow(0, rank.index, 2).fill_(rank.index + 1);
      if (rank.index == 1) rank.weights["scalar"].zero_();
      rank.engine->barrier(Barrier::kExplicit);
      EXPECT_EQ(rank.weights["in"].narrow(0, 0, 4).select(1, 5).sum().item<float>(), 7);
      rank.engine->barrier(Barrier::kExplicit);
    });
    Tensors expected = initial_weights();
    expected["out"].fill_(1.5);
    expected["scalar"].zero_();
    for (const int rank : {2, 1, 0}) expected["in"].narrow(0, rank, 2).fill_(rank + 1);
    for (const auto& [name, weight] : expected) EXPECT_TRUE(masters.at(name).equal(weight)) << name;
  }
}

TEST_P(EveryStage, OneRanksInfinitySkipsTheStepOnAll) {
  for (const auto precision :
       {config::Precision::kFp32, config::Precision::kBf16, config::Precision::kFp16}) {
    config.precision = precision;
    const Tensors masters = run_ranks(3, config, [&](Rank& rank) {
      rank.engine->backward(rank.weights["out"].sum().mul(rank.index == 2 ? INFINITY : 1e-3), 1, true);
      EXPECT_TRUE(rank.engine->step(std::span(&config.optimizer, 1)).skipped);
      EXPECT_EQ(rank.engine->counters().skipped_steps, 1);
      EXPECT_EQ(rank.engine->counters().applied_steps, 0);
    });
    expect_same_update(masters, initial_weights());
  }
}

TEST_P(EveryStage, SumsBf16GradientsInFp32) {
  config.precision = config::Precision::kBf16;
  run_ranks(2, config, [&](Rank& rank) {
    for (int pass = 1; pass <= 301; ++pass)
      rank.engine->backward(rank.weights["scalar"].mul(1), 1, pass == 301);
    EXPECT_EQ(rank.engine->step(std::span(&config.optimizer, 1)).grad_norm, 602);
  });
}

TEST_P(EveryStage, NoOptimizerDependsOnTheWorldSize) {
  using enum config::OptimizerKind;
  const LossFunction rank_0_only = [](Tensors& w, int rank, int pass) {
    return rank == 0 ? diverging_loss(w, 2, pass) : at::Tensor();
  };
  for (const auto kind : {kAdam, kLamb, kLion, kAdagrad, kSgd}) {
    config.optimizer = {.kind = kind, .learning_rate = 0.01, .weight_decay = 0.1, .momentum = 0.9};
    config.max_grad_norm = 0.1;
    const auto body = [&](Rank& rank) { train(rank, config, rank_0_only, 5, 1); };
    config::EngineConfig unsharded = config;
    unsharded.zero = {.stage = 0};
    expect_same_update(run_ranks(3, config, body), run_ranks(1, unsharded, body));
  }
}

TEST(Engine, AtStage3ParametersKeepTheirShapeAndLoseTheirBytes) {
  const config::EngineConfig config{.zero = {.stage = 3, .max_unit_numel = 0, .max_live_numel = 0}};
  run_ranks(2, config, [&](Rank& rank) {
    EXPECT_TRUE(rank.weights["w_hh"].equal(initial_weights()["w_hh"]));
    rank.engine->end_forward();
    for (const auto& [name, shape] : kShapes) {
      EXPECT_EQ(rank.weights[name].sizes(), shape);
      EXPECT_EQ(rank.weights[name].storage().nbytes(), 0U);
    }
  });
}

TEST(Engine, AtStage3ALookupHoldsNeitherItsEmbeddingNorAWholeGradient) {
  memory::install_cpu_allocator();
  comm::MemoryStore store;
  const auto collectives = comm::connect(store, {.rank = 0, .world_size = 1});
  const at::Tensor embedding = placeholder({100'000, 64}, at::kFloat, c10::kCPU).requires_grad_();
  const config::EngineConfig config{.zero = {.stage = 3}};
  Engine engine({{"embedding", embedding}}, config, *collectives, c10::kCPU);
  engine.load_state([](const StateRange& /*range*/, std::span<float> out) { std::ranges::fill(out, 1); },
                    /*with_moments=*/false, ignore_progress);

  // The first pass makes the fp32 sums.
  const std::int64_t before = memory::cpu_usage().peak_live_bytes + 4 * embedding.numel();
  engine.backward(at::embedding(embedding, at::arange(0, 100'000, 4000)).sum(), 1, true);
  EXPECT_EQ(engine.step(std::span(&config.optimizer, 1)).grad_norm, 40);
  EXPECT_LT(memory::cpu_usage().peak_live_bytes - before, embedding.numel() / 10);
}

TEST(Engine, OnACpuGradientSumsTakeNoMemoryBetweenSteps) {
  memory::install_cpu_allocator();
  comm::MemoryStore store;
  const auto collectives = comm::connect(store, {.rank = 0, .world_size = 1});
  const at::Tensor weight = placeholder({1000, 1000}, at::kFloat, c10::kCPU).requires_grad_();
  const config::EngineConfig config{.zero = {.stage = 3}};
  Engine engine({{"weight", weight}}, config, *collectives, c10::kCPU);
  engine.load_state([](const StateRange& /*range*/, std::span<float> out) { std::ranges::fill(out, 1); },
                    /*with_moments=*/false, ignore_progress);

  for (const int passes : {2, 1}) {
    for (int pass = 1; pass <= passes; ++pass) engine.backward(weight.sum(), 1, pass == passes);
    EXPECT_EQ(engine.step(std::span(&config.optimizer, 1)).grad_norm, 1000 * passes);
    // The masters and two moments are left.
    EXPECT_LT(memory::cpu_usage().live_bytes, 13 * weight.numel());
  }
}

TEST(Engine, AtStage3APointerToAReleasedParameterIsAnError) {
  run_ranks(1, {.zero = {.stage = 3}}, [](Rank& rank) {
    const auto from_another_thread = [&] { std::async([&] { return rank.weights["out"].sum(); }).get(); };
    EXPECT_THAT(from_another_thread, ThrowsMessage<c10::Error>(HasSubstr("the parameter out is sharded")));
  });
}

TEST(Engine, RanksAtDifferentBarriersAreBothNamed) {
  const config::EngineConfig config{.zero = {.stage = 3}};
  run_ranks(2, config, [&](Rank& rank) {
    EXPECT_THAT([&] { rank.engine->barrier(rank.index == 0 ? Barrier::kSave : Barrier::kStep); },
                ThrowsMessage<Error>(HasSubstr("rank 1 is in step() while rank 0 is saving a checkpoint")));
  });
}

TEST(Engine, ARunOfSkippedStepsNamesTheFirstNonFiniteParameter) {
  const config::EngineConfig config{.zero = {.stage = 2}, .max_skipped_steps = 3};
  run_ranks(2, config, [&](Rank& rank) {
    const auto step = [&] {
      const at::Tensor bad = rank.weights["out"].sum().add(rank.weights["expert2"].sum());
      rank.engine->backward(bad.mul(rank.index == 1 ? NAN : 1).add(rank.weights["in"].sum()), 1, true);
      rank.engine->step(std::span(&config.optimizer, 1));
    };
    step();
    step();
    EXPECT_THAT(step, ThrowsMessage<Error>(HasSubstr("non-finite gradient is expert2")));
  });
}

}  // namespace
}  // namespace shardrun::zero
