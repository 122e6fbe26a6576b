// GRU, LSTM and RNN. One matmul covers the inputs of all steps, and the steps themselves are in fp32.

#include <ATen/ops/stack.h>

#include "runtime/onnx/operators/call.h"

namespace shardrun::onnx {
namespace {

enum CellInput : std::size_t {
  kValues,
  kWeights,
  kRecurrence,
  kBias,
  kLengths,
  kFirstHidden,
  kFirstCell,
  kPeepholes
};

/// The hidden state, and in an LSTM the cell.
using State = Tensors;

/// One direction's share of a node.
class Direction {
 public:
  Direction(const Call& call, std::int64_t index, std::vector<std::string> activations)
      : call_(call), index_(index), activations_(std::move(activations)), recurrence_(own(kRecurrence).t()) {
    if (const Attribute* named = call.node.find("activations")) {
      const std::size_t count = activations_.size();
      for (std::size_t i = 0; i < count; ++i) activations_[i] = named->texts.at(index * count + i);
    }
    if (call.has(kBias)) biases_ = own(kBias).chunk(2);
    if (call.has(kPeepholes)) peepholes_ = own(kPeepholes).chunk(3);
  }

  /// The inputs' part of the gates, for all steps.
  at::Tensor project(const at::Tensor& values) const {
    const at::Tensor gates = wide(linear(values, call_[kWeights].select(0, index_), {}, false, call_.mode));
    return biases_.empty() ? gates : gates.add(biases_[0]);
  }

  State rnn(const at::Tensor& gates, const State& state) const {
    return {activate(0, gates.add(recur(state[0])))};
  }

  State gru(const at::Tensor& gates, const State& state) const {
    const at::Tensor& hidden = state[0];
    const Tensors given = gates.chunk(3, 1);
    const Tensors held = recur(hidden).chunk(3, 1);
    const at::Tensor update = activate(0, given[0].add(held[0]));
    const at::Tensor reset = activate(0, given[1].add(held[1]));
    const at::Tensor kept =
        call_.flag("linear_before_reset") ? reset.mul(held[2]) : recur(reset.mul(hidden)).chunk(3, 1)[2];
    return {activate(1, given[2].add(kept)).lerp(hidden, update)};
  }

  State lstm(const at::Tensor& gates, const State& state) const {
    const Tensors sums = gates.add(recur(state[0])).chunk(4, 1);
    const auto gate = [&](std::size_t which, const at::Tensor& cell) {
      return activate(0, peepholes_.empty() ? sums[which] : sums[which].addcmul(peepholes_[which], cell));
    };
    const at::Tensor input = gate(0, state[1]);
    const at::Tensor forget = call_.flag("input_forget") ? input.neg().add(1) : gate(2, state[1]);
    const at::Tensor cell = forget.mul(state[1]).addcmul(input, activate(1, sums[3]));
    return {gate(1, cell).mul(function(2, cell)), cell};
  }

 private:
  at::Tensor own(CellInput input) const { return wide(call_[input]).select(0, index_); }

  at::Tensor recur(const at::Tensor& hidden) const {
    return biases_.empty() ? hidden.mm(recurrence_) : biases_[1].addmm(hidden, recurrence_);
  }

  at::Tensor activate(std::size_t which, const at::Tensor& sums) const {
    const double limit = call_.number("clip", 0);
    return function(which, limit > 0 ? sums.clamp(-limit, limit) : sums);
  }

  at::Tensor function(std::size_t which, const at::Tensor& values) const {
    const std::string& name = activations_[which];
    if (name == "Sigmoid") return values.sigmoid();
    if (name == "Tanh") return values.tanh();
    if (name == "Relu") return values.relu();
    throw NodeError("its activation is {}; only Sigmoid, Tanh and Relu are supported", name);
  }

  const Call& call_;
  std::int64_t index_;
  std::vector<std::string> activations_;
  at::Tensor recurrence_;
  /// The inputs' and the recurrence's.
  Tensors biases_;
  Tensors peepholes_;
};

using Cell = State (Direction::*)(const at::Tensor& gates, const State& state) const;

/// Returns every step's hidden state, and leaves the last state in `state`.
at::Tensor unroll(const Call& call, const Direction& direction, Cell cell, const at::Tensor& values,
                  bool backwards, State& state) {
  const Tensors gates = direction.project(values).unbind(0);
  Tensors outputs(gates.size());
  for (std::int64_t done = 0; done < std::ssize(gates); ++done) {
    const std::int64_t time = backwards ? std::ssize(gates) - 1 - done : done;
    State next = (direction.*cell)(gates[time], state);
    outputs[time] = next[0];
    if (call.has(kLengths)) {
      const at::Tensor running = call[kLengths].gt(time).unsqueeze(1);
      outputs[time] = next[0].where(running, 0);
      for (std::size_t i = 0; i < next.size(); ++i) next[i] = next[i].where(running, state[i]);
    }
    state = std::move(next);
  }
  return at::stack(outputs);
}

Tensors recurrent(const Call& call, Cell cell, const std::vector<std::string>& activations) {
  const bool batch_first = call.flag("layout");
  const auto swapped = [&](const at::Tensor& one) { return batch_first ? one.transpose(0, 1) : one; };
  const at::Tensor values = swapped(call[kValues]);
  const std::string way = call.text("direction", "forward");
  // Every step's output, and then each part of the last state.
  std::vector<Tensors> results(cell == &Direction::lstm ? 3 : 2);
  for (std::int64_t index = 0; index < (way == "bidirectional" ? 2 : 1); ++index) {
    State state;
    for (std::size_t first = kFirstHidden; state.size() + 1 < results.size(); ++first) {
      state.push_back(call.has(first)
                          ? swapped(wide(call[first])).select(0, index)
                          : values.new_zeros({values.size(1), call[kRecurrence].size(2)}, c10::kFloat));
    }
    const Direction direction(call, index, activations);
    results[0].push_back(unroll(call, direction, cell, values, way == "reverse" || index == 1, state));
    for (std::size_t i = 0; i < state.size(); ++i) results[i + 1].push_back(state[i]);
  }
  const at::Tensor steps = at::stack(results[0], 1);
  Tensors outputs{batch_first ? steps.permute({2, 0, 1, 3}) : steps};
  for (std::size_t i = 1; i < results.size(); ++i) outputs.push_back(swapped(at::stack(results[i])));
  return outputs;
}

constexpr unsigned kKeepsBoth = kKeepsInputs | kKeepsOutput;

constexpr Operator kRecurrentOperators[] = {
    {"GRU", [](const Call& c) { return recurrent(c, &Direction::gru, {"Sigmoid", "Tanh"}); }, kKeepsBoth},
    {"LSTM", [](const Call& c) { return recurrent(c, &Direction::lstm, {"Sigmoid", "Tanh", "Tanh"}); },
     kKeepsBoth},
    {"RNN", [](const Call& c) { return recurrent(c, &Direction::rnn, {"Tanh"}); }, kKeepsBoth},
};

}  // namespace

std::span<const Operator> recurrent_operators() { return kRecurrentOperators; }

}  // namespace shardrun::onnx
