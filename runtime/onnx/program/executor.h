#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "runtime/onnx/operators/call.h"
#include "runtime/onnx/program/program.h"

namespace shardrun::onnx {

/// Runs a program's instructions as ATen operators, so that autograd and the engine see them. An instruction
/// runs on the host unless one of its operands is on the device.
class Executor {
 public:
  using Named = std::map<std::string, at::Tensor>;

  /// With `recompute`, a pass that records gradients keeps only the inputs of each stretch of layers, and
  /// runs the stretch again in the backward pass.
  Executor(Program program, c10::Device device, bool recompute = false);

  const Program& program() const { return program_; }
  bool recomputes() const { return !stretches_.empty(); }

  /// `given` has the inputs and the parameters. A failure names its node. The backward pass needs the
  /// executor.
  Tensors run(const Named& given, Mode mode) const;

  struct Bytes {
    /// For the backward pass.
    std::int64_t kept = 0;
    /// The most that enter and leave one instruction.
    std::int64_t widest = 0;
  };
  /// The activations that run() would hold, going by a trial run.
  Bytes activation_bytes(const Named& given) const;

  struct Matmuls {
    /// With weights, before and after the loss's rows are picked.
    std::int64_t in_body = 0;
    std::int64_t in_head = 0;
    /// Between activations.
    std::int64_t in_attention = 0;
  };
  /// The multiplications in run()'s matmuls, going by a trial run.
  Matmuls multiplications(const Named& given) const;

 private:
  struct Slot {
    at::Tensor tensor;
    /// Its copy on the device, once something has needed one.
    at::Tensor uploaded;
  };
  struct Frame {
    std::vector<Slot> slots;
    Mode mode;
    std::function<void(const Instruction&, const Tensors& inputs, const Tensors& outputs)> observe;

    /// Undefined for an absent value.
    Tensors tensors_of(const std::vector<ValueId>& ids) const;
  };
  /// Instructions [begin, end) of the body.
  struct Stretch {
    std::size_t begin = 0;
    std::size_t end = 0;
    /// The activations that it reads from before it.
    std::vector<ValueId> inputs;
    ValueId output = kAbsent;
  };

  void find_stretches();
  Frame frame_for(const Named& given, Mode mode) const;
  void run_range(const Block& block, std::size_t begin, std::size_t end, Frame& frame) const;
  void run_recomputed(const Stretch& stretch, Frame& frame) const;
  Tensors evaluate(const Instruction& step, Frame& frame) const;
  Tensors operands(const Instruction& step, Frame& frame) const;

  Program program_;
  c10::Device device_;
  std::vector<Slot> constants_;
  std::vector<Stretch> stretches_;
};

}  // namespace shardrun::onnx
