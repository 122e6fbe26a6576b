#include "runtime/onnx/program/executor.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include <c10/core/GradMode.h>

#include "runtime/models/autograd.h"
#include "runtime/onnx/operators/fused.h"

namespace shardrun::onnx {
namespace {

/// Attention and a feed-forward network each have at least this many.
constexpr int kMatmulsPerStretch = 2;
/// No one layer has this many.
constexpr int kMatmulsAcrossLayers = 10;

bool is_matmul(const Instruction& step) { return step.is(kLinear) || step.is("Gemm") || step.is("Conv"); }

/// The activations that outlive a layer, such as DeBERTa's relative positions.
std::set<ValueId> side_values(const Program& program) {
  std::set<ValueId> sides;
  std::map<ValueId, int> born;
  int matmuls = 0;
  for (const Instruction& step : program.body.instructions) {
    matmuls += is_matmul(step) ? 1 : 0;
    for (const ValueId output : step.outputs) {
      if (output != kAbsent && program.values[output].learned) born[output] = matmuls;
    }
    for (const ValueId freed : step.freed) {
      if (born.contains(freed) && matmuls - born[freed] >= kMatmulsAcrossLayers) sides.insert(freed);
    }
  }
  return sides;
}

/// The storages that a backward pass would need, each counted once.
class Kept {
 public:
  void add(const at::Tensor& tensor) {
    // A weak reference frees the bytes, yet keeps another storage from taking the address.
    const bool is_new = tensor.defined() && tensor.is_floating_point() &&
                        storages_.insert(tensor.storage().getWeakStorageImpl()).second;
    if (is_new) bytes += static_cast<std::int64_t>(tensor.storage().nbytes());
  }

  std::int64_t bytes = 0;

 private:
  std::set<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
};

}  // namespace

Executor::Executor(Program program, c10::Device device, bool recompute)
    : program_(std::move(program)), device_(device), constants_(program_.values.size()) {
  std::vector<ValueId> used = program_.body.results;
  for (const Instruction& step : program_.body.instructions) {
    used.insert(used.end(), step.inputs.begin(), step.inputs.end());
  }
  for (const ValueId id : used) {
    if (id == kAbsent || !program_.values[id].constant || constants_[id].tensor.defined()) continue;
    const at::Tensor& constant = *program_.values[id].constant;
    constants_[id] = {constant, device.is_cpu() ? at::Tensor() : constant.to(device)};
  }
  if (recompute) find_stretches();
}

void Executor::find_stretches() {
  const std::vector<Instruction>& steps = program_.body.instructions;
  const std::set<ValueId> sides = side_values(program_);
  std::set<ValueId> activations;
  std::optional<Stretch> open;
  int matmuls = 0;
  for (std::size_t i = 0; i + 1 < steps.size(); ++i) {
    for (const ValueId input : steps[i].inputs) {
      if (open && sides.contains(input) && std::ranges::count(open->inputs, input) == 0)
        open->inputs.push_back(input);
    }
    for (const ValueId output : steps[i].outputs) {
      if (sides.contains(output)) {
        open.reset();  // A stretch has one output.
      } else if (output != kAbsent && program_.values[output].learned) {
        activations.insert(output);
      }
    }
    for (const ValueId freed : steps[i].freed) activations.erase(freed);
    matmuls += is_matmul(steps[i]) ? 1 : 0;
    if (activations.size() != 1) continue;
    const ValueId only = *activations.begin();
    if (open && (matmuls < kMatmulsPerStretch || only == open->inputs[0])) continue;
    if (open) stretches_.push_back({open->begin, i + 1, open->inputs, only});
    open = Stretch{.begin = i + 1, .inputs = {only}};
    matmuls = 0;
  }
}

Tensors Executor::Frame::tensors_of(const std::vector<ValueId>& ids) const {
  Tensors tensors;
  tensors.reserve(ids.size());
  for (const ValueId id : ids) tensors.push_back(id == kAbsent ? at::Tensor() : slots[id].tensor);
  return tensors;
}

Executor::Frame Executor::frame_for(const Named& given, Mode mode) const {
  Frame frame{constants_, mode};
  for (const auto* names : {&program_.inputs, &program_.parameters}) {
    for (const auto& [name, id] : *names) frame.slots[id].tensor = given.at(name);
  }
  return frame;
}

Tensors Executor::run(const Named& given, Mode mode) const {
  Frame frame = frame_for(given, mode);
  std::size_t done = 0;
  for (std::size_t i = 0; i < stretches_.size() && c10::GradMode::is_enabled(); ++i) {
    run_range(program_.body, done, stretches_[i].begin, frame);
    run_recomputed(stretches_[i], frame);
    done = stretches_[i].end;
  }
  run_range(program_.body, done, program_.body.instructions.size(), frame);
  return frame.tensors_of(program_.body.results);
}

void Executor::run_recomputed(const Stretch& stretch, Frame& frame) const {
  Tensors inputs = frame.tensors_of(stretch.inputs);
  // Frozen layers at the start keep nothing anyway.
  if (!inputs[0].requires_grad()) return run_range(program_.body, stretch.begin, stretch.end, frame);
  std::map<ValueId, Slot> outer;
  for (std::size_t i = stretch.begin; i < stretch.end; ++i) {
    for (const ValueId id : program_.body.instructions[i].inputs) {
      if (id != kAbsent && frame.slots[id].tensor.defined()) outer[id] = frame.slots[id];
    }
  }
  // The first run is in the pass's own frame, since later instructions read the masks and sizes that it
  // makes.
  const auto first = std::make_shared<Frame*>(&frame);
  const auto body = [this, stretch, outer, first, mode = frame.mode](at::TensorList given) {
    Frame again{.mode = mode};
    Frame* used = std::exchange(*first, nullptr);
    if (used == nullptr) {
      used = &again;
      again.slots.resize(constants_.size());
      for (const auto& [id, slot] : outer) again.slots[id] = slot;
    }
    for (std::size_t i = 0; i < given.size(); ++i) used->slots[stretch.inputs[i]] = {given[i]};
    run_range(program_.body, stretch.begin, stretch.end, *used);
    return used->slots[stretch.output].tensor;
  };
  frame.slots[stretch.output] = {models::recomputed(std::move(inputs), body)};
}

void Executor::run_range(const Block& block, std::size_t begin, std::size_t end, Frame& frame) const {
  for (std::size_t i = begin; i < end; ++i) {
    const Instruction& step = block.instructions[i];
    Tensors results = evaluate(step, frame);
    for (std::size_t j = 0; j < step.outputs.size(); ++j) {
      if (step.outputs[j] != kAbsent) frame.slots[step.outputs[j]] = {std::move(results[j])};
    }
    for (const ValueId id : step.freed) frame.slots[id] = {};
  }
}

Tensors Executor::evaluate(const Instruction& step, Frame& frame) const {
  const auto failure = [&](std::string_view cause) {
    return Error("{} failed: {}", step.node->title(), cause.substr(0, cause.find('\n')));
  };
  try {
    if (step.op == nullptr) {
      const Block& branch = step.branches[frame.slots[step.inputs[0]].tensor.item<bool>() ? 0 : 1];
      run_range(branch, 0, branch.instructions.size(), frame);
      Tensors results = frame.tensors_of(branch.results);
      // What the branch made for its results is not for the outer block to free.
      for (const Instruction& inner : branch.instructions) {
        for (const ValueId id : inner.outputs) {
          if (id != kAbsent) frame.slots[id] = {};
        }
      }
      return results;
    }
    const Call call{*step.node, program_.opset, frame.mode, operands(step, frame)};
    Tensors results = invoke(*step.op, call);
    if (frame.observe) frame.observe(step, call.inputs, results);
    return results;
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    throw failure(error.what_without_backtrace());
  } catch (const std::logic_error&) {
    throw failure("its attributes do not fit its inputs");
  } catch (const NodeError& error) {
    throw failure(error.what());
  }
}

Tensors Executor::operands(const Instruction& step, Frame& frame) const {
  Tensors inputs = frame.tensors_of(step.inputs);
  const auto data =
      std::span(inputs).first(std::min(inputs.size(), step.op->is(kHostArguments) ? 1 : inputs.size()));
  if (std::ranges::none_of(data, [](const at::Tensor& one) { return one.defined() && !one.is_cpu(); }))
    return inputs;
  for (std::size_t i = 0; i < data.size(); ++i) {
    if (!data[i].defined() || !data[i].is_cpu() || (data[i].dim() == 0 && step.op->is(kTakesScalars)))
      continue;
    Slot& slot = frame.slots[step.inputs[i]];
    if (!slot.uploaded.defined()) slot.uploaded = slot.tensor.to(device_);
    data[i] = slot.uploaded;
  }
  return inputs;
}

Executor::Bytes Executor::activation_bytes(const Named& given) const {
  const c10::NoGradGuard no_grad;
  Frame frame = frame_for(given, {.training = true, .trial = true});
  Kept kept;
  std::int64_t widest = 0;
  frame.observe = [&](const Instruction& step, const Tensors& inputs, const Tensors& outputs) {
    if (step.outputs[0] == kAbsent || !program_.values[step.outputs[0]].learned) return;
    const auto varies = [&](ValueId id) { return id != kAbsent && !program_.values[id].constant; };
    // A matmul with a constant needs only that constant.
    const bool keeps_inputs = step.op->is(kKeepsInputs) && (!(step.is("Mul") || step.is("Div")) ||
                                                            std::ranges::all_of(step.inputs, varies));
    Kept here;
    for (const Tensors* tensors : {&inputs, &outputs}) {
      for (const at::Tensor& tensor : *tensors) {
        here.add(tensor);
        if (tensors == &inputs ? keeps_inputs : step.op->is(kKeepsOutput)) kept.add(tensor);
      }
    }
    widest = std::max(widest, here.bytes);
  };
  std::int64_t largest_stretch = 0;
  std::size_t done = 0;
  for (const Stretch& stretch : stretches_) {
    run_range(program_.body, done, stretch.begin, frame);
    kept.add(frame.slots[stretch.inputs[0]].tensor);
    const std::int64_t before = kept.bytes;
    run_range(program_.body, stretch.begin, done = stretch.end, frame);
    largest_stretch = std::max(largest_stretch, std::exchange(kept.bytes, before) - before);
  }
  run_range(program_.body, done, program_.body.instructions.size(), frame);
  return {kept.bytes + largest_stretch, widest};
}

Executor::Matmuls Executor::multiplications(const Named& given) const {
  const c10::NoGradGuard no_grad;
  Frame frame = frame_for(given, {.training = true, .trial = true});
  Matmuls counts;
  std::int64_t* with_weights = &counts.in_body;
  frame.observe = [&](const Instruction& step, const Tensors& inputs, const Tensors& outputs) {
    if (step.is(kPick)) {
      with_weights = &counts.in_head;
    } else if (step.is(kAttend)) {
      counts.in_attention += 2 * outputs[0].numel() * inputs[attending::kTransposedKey].size(-1);
    } else if (step.is("Attention")) {
      counts.in_attention += 2 * outputs[0].numel() * inputs[1].size(-2);
    } else if (step.is(kLinear) || step.is("Gemm") || step.is("MatMul")) {
      (inputs[1].dim() > 2 ? counts.in_attention : *with_weights) += outputs[0].numel() * inputs[0].size(-1);
    } else if (step.is("Conv")) {
      *with_weights += outputs[0].numel() * (inputs[1].numel() / inputs[1].size(0));
    } else if (step.is("LSTM") || step.is("GRU") || step.is("RNN")) {
      *with_weights += inputs[0].size(0) * inputs[0].size(1) * (inputs[1].numel() + inputs[2].numel());
    }
  };
  run_range(program_.body, 0, program_.body.instructions.size(), frame);
  return counts;
}

}  // namespace shardrun::onnx
