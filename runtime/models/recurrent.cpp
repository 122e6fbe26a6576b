// One direction of one layer of a GRU or an LSTM.
//
// LibTorch's own operators would keep the state in a 16-bit model's type and sum the weights' gradients
// over time in it, and on a GPU they want all weights in one storage. Here the recurrence runs in fp32, and
// each weight's gradient is one matmul over all tokens.

#include <cmath>
#include <functional>
#include <utility>

#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"
#include "runtime/models/matmuls.h"
#include "runtime/models/operators.h"

namespace shardrun::models {
namespace {

using at::Tensor;

/// The hidden state, and after it an LSTM's cell. Each is [rows, width].
using State = std::vector<Tensor>;

struct TurnGradients {
  /// Of the gates' two summands.
  Tensor from_input;
  Tensor from_hidden;
  /// Of the previous state, besides what reaches it through `from_hidden`.
  State state;
};

/// One time step.
struct Turn {
  State next;
  std::function<TurnGradients(const State& of_next)> backward;
};

Turn gru_turn(const Tensor& from_input, const Tensor& from_hidden, const State& state) {
  const std::vector<Tensor> x = from_input.chunk(3, 1);
  const std::vector<Tensor> h = from_hidden.chunk(3, 1);
  const Tensor reset = h[0].add(x[0]).sigmoid_();
  const Tensor update = h[1].add(x[1]).sigmoid_();
  const Tensor recalled = h[2].clone();
  const Tensor candidate = reset.mul(recalled).add_(x[2]).tanh_();
  const auto backward = [=, previous = state[0]](const State& of_next) {
    const Tensor of_previous = of_next[0].mul(update);
    const Tensor of_candidate = at::tanh_backward(of_next[0].sub(of_previous), candidate);
    const Tensor of_reset = at::sigmoid_backward(of_candidate.mul(recalled), reset);
    const Tensor of_update = at::sigmoid_backward(previous.sub(candidate).mul_(of_next[0]), update);
    return TurnGradients{at::cat({of_reset, of_update, of_candidate}, 1),
                         at::cat({of_reset, of_update, of_candidate.mul(reset)}, 1),
                         {of_previous}};
  };
  return {{candidate.lerp(state[0], update)}, backward};
}

Turn lstm_turn(const Tensor& from_input, const Tensor& from_hidden, const State& state) {
  const std::vector<Tensor> gates = from_hidden.add(from_input).chunk(4, 1);
  const Tensor input = gates[0].sigmoid();
  const Tensor forget = gates[1].sigmoid();
  const Tensor candidate = gates[2].tanh();
  const Tensor output = gates[3].sigmoid();
  const Tensor cell = forget.mul(state[1]).addcmul_(input, candidate);
  const Tensor squashed = cell.tanh();
  const auto backward = [=, previous = state[1]](const State& of_next) {
    const Tensor of_cell = at::tanh_backward(of_next[0].mul(output), squashed).add_(of_next[1]);
    const Tensor of_gates = at::cat({at::sigmoid_backward(of_cell.mul(candidate), input),
                                     at::sigmoid_backward(of_cell.mul(previous), forget),
                                     at::tanh_backward(of_cell.mul(input), candidate),
                                     at::sigmoid_backward(of_next[0].mul(squashed), output)},
                                    1);
    return TurnGradients{of_gates, of_gates, {of_cell.new_zeros(of_cell.sizes()), of_cell.mul(forget)}};
  };
  return {{output.mul(squashed), cell}, backward};
}

struct CellKind {
  Turn (*turn)(const Tensor& from_input, const Tensor& from_hidden, const State& state);
  std::int64_t gates;
  std::size_t states;
  /// How many tensors of a state's size a turn keeps, the previous state included.
  std::int64_t kept;
};

CellKind kind_of(Cell cell) {
  return cell == Cell::kGru ? CellKind{gru_turn, 3, 1, 5} : CellKind{lstm_turn, 4, 2, 7};
}

/// One walk along a batch's rows, and the walk back for its gradients. Padding leaves the state as it is.
class Scan {
 public:
  Scan(const RecurrentOptions& options, const Pass& pass)
      : kind_(kind_of(options.cell)), options_(options), rows_(pass.rows), length_(pass.length) {
    if (pass.key_mask.defined()) real_ = pass.key_mask.eq(0).view({rows_, length_, 1});
  }

  /// `from_input` is [tokens, gates x width]. With `record`, it keeps what backward() needs.
  Tensor forward(const Tensor& from_input, const Tensor& weight, const Tensor& bias, bool record) {
    const Tensor wide_weight = weight.to(c10::kFloat);
    const Tensor wide_bias = bias.defined() ? bias.to(c10::kFloat) : bias;
    Tensor output = from_input.new_empty({rows_ * length_, options_.width});
    State state = zeros_like_state(from_input);
    for (std::int64_t step = 0; step < length_; ++step) {
      Turn turn = kind_.turn(at_step(from_input, step), at::linear(state[0], wide_weight, wide_bias), state);
      if (record) turns_.push_back({state[0], std::move(turn.backward)});
      state = unless_padding(step, std::move(turn.next), state);
      at_step(output, step).copy_(state[0]);
    }
    return output;
  }

  /// The gradients of forward()'s tensors.
  std::vector<Tensor> backward(const Tensor& gradient, const Tensor& weight) {
    const Tensor wide_weight = weight.to(c10::kFloat);
    const Tensor of_input = gradient.new_empty({gradient.size(0), weight.size(0)});
    const Tensor of_hidden = gradient.new_empty(of_input.sizes());
    const Tensor previous = gradient.new_empty(gradient.sizes());
    const State nothing = zeros_like_state(gradient);
    State of_state = nothing;
    for (std::int64_t step = length_ - 1; step >= 0; --step, turns_.pop_back()) {
      of_state[0] = of_state[0].add(at_step(gradient, step));
      TurnGradients found = turns_.back().backward(unless_padding(step, of_state, nothing));
      found.state[0].addmm_(found.from_hidden, wide_weight);
      of_state = unless_padding(step, std::move(found.state), of_state);
      at_step(of_input, step).copy_(found.from_input);
      at_step(of_hidden, step).copy_(found.from_hidden);
      at_step(previous, step).copy_(turns_.back().previous);
    }
    std::vector<Tensor> results = {of_input, times(of_hidden, previous, {.left = true})};
    if (options_.bias) results.push_back(of_hidden.sum(0));
    return results;
  }

 private:
  struct Recorded {
    Tensor previous;
    decltype(Turn::backward) backward;
  };

  State zeros_like_state(const Tensor& neighbour) const {
    State zeros(kind_.states, neighbour.new_zeros({rows_, options_.width}, c10::kFloat));
    return zeros;
  }

  /// Each row's token at a step of the walk.
  Tensor at_step(const Tensor& tokens, std::int64_t step) const {
    return tokens.reshape({rows_, length_, -1}).select(1, options_.reversed ? length_ - 1 - step : step);
  }

  State unless_padding(std::int64_t step, State state, const State& otherwise) const {
    if (!real_.defined()) return state;
    const Tensor real = at_step(real_, step);
    for (std::size_t i = 0; i < state.size(); ++i) state[i] = at::where(real, state[i], otherwise[i]);
    return state;
  }

  CellKind kind_;
  RecurrentOptions options_;
  std::int64_t rows_;
  std::int64_t length_;
  Tensor real_;
  std::vector<Recorded> turns_;
};

}  // namespace

BlockPtr recurrent(Blueprint& blueprint, const std::string& owner, const std::string& suffix,
                   const RecurrentOptions& options) {
  const CellKind kind = kind_of(options.cell);
  const std::int64_t gates = kind.gates * options.width;
  const Origin origin = {.fill = Fill::kUniform, .deviation = 1 / std::sqrt(options.width)};
  struct Affine {
    ParameterId weight = 0;
    std::optional<ParameterId> bias;
  };
  const auto declare = [&](const std::string& part, std::int64_t in) {
    Affine affine = {blueprint.add({{owner + ".weight_" + part + suffix, {gates, in}}, true, origin})};
    if (options.bias)
      affine.bias = blueprint.add({{owner + ".bias_" + part + suffix, {gates}}, false, origin});
    return affine;
  };
  const Affine of_input = declare("ih", options.in);
  const Affine of_hidden = declare("hh", options.width);

  const auto forward = [=](const Tensor& input, const Pass& pass) {
    const Tensor from_input = pass.pad(projected(input, pass[of_input.weight], pass[of_input.bias]));
    const Tensor& weight = pass[of_hidden.weight];
    const Tensor bias = pass[of_hidden.bias];
    const bool record = c10::GradMode::is_enabled();
    return pass.pack(differentiable(defined_among({from_input, weight, bias}), [&] {
      const auto scan = std::make_shared<Scan>(options, pass);
      return Step{scan->forward(from_input, weight, bias, record),
                  [scan, weight](const Tensor& gradient) { return scan->backward(gradient, weight); }};
    }));
  };
  const auto footprint = [=](Extent& extent) {
    const std::int64_t input = extent.bytes();
    extent.width = options.width;
    extent.widest = std::max(extent.widest, input + (kind.gates + 1) * extent.bytes());
    const std::int64_t kept = input + kind.kept * 4 * extent.numel();
    return Footprint{kept, kept + (2 * kind.gates + 2) * extent.bytes()};
  };
  return make_block(forward, footprint);
}

}  // namespace shardrun::models
