#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/base/error.h"
#include "runtime/onnx/file/document.h"
#include "runtime/onnx/operators/operator.h"

// Note [One precision policy]: the float types that a graph names mean nothing here. A weight has the job's
// type, which may be narrow (16-bit), and every other float starts as fp32. Then:
//   - A matmul with a narrow operand is narrow.
//   - Reductions, softmax, recurrences, and functions that can leave fp16's range give fp32.
//   - A normalisation works in fp32, and gives its scale's type.
//   - Elsewhere, narrow and fp32 operands give fp32; only a scalar of everyday size leaves a tensor narrow.
// So masks, positions and angles never pass through 16 bits.

namespace shardrun::onnx {

using Tensors = std::vector<at::Tensor>;

struct Mode {
  bool training = false;
  /// Only the shapes of the results matter, and the weights are zeros that take no memory.
  bool trial = false;
};

/// What is wrong with a node or its inputs. The executor adds the node's name.
class NodeError : public Error {
 public:
  using Error::Error;
};

/// One run of one node.
class Call {
 public:
  const Node& node;
  std::int64_t opset;
  Mode mode;
  Tensors inputs;

  bool has(std::size_t input) const { return input < inputs.size() && inputs[input].defined(); }
  const at::Tensor& operator[](std::size_t input) const;
  /// Undefined if it is left out.
  at::Tensor optional(std::size_t input) const { return has(input) ? inputs[input] : at::Tensor(); }
  bool wants(std::size_t output) const {
    return output < node.outputs.size() && !node.outputs[output].empty();
  }

  bool flag(std::string_view attribute, bool fallback = false) const {
    return node.integer(attribute, fallback) != 0;
  }
  double number(std::string_view attribute, double fallback) const;
  std::string text(std::string_view attribute, std::string_view fallback) const;
  Shape integers(std::string_view attribute, const Shape& fallback = {}) const;
  /// A list that early opsets give as an attribute, and later ones as an input. Empty if it is neither.
  Shape list(std::string_view attribute, std::size_t input) const;
  /// The attribute "axis", counted from the front of the first input.
  std::int64_t axis(std::int64_t fallback) const;
};

Tensors invoke(const Operator& op, const Call& call);

/// fp32 for every float type.
c10::ScalarType scalar_type(DataType type);
/// On the host.
at::Tensor load(const Tensor& tensor);
at::Tensor host_tensor(c10::IntArrayRef values);
Shape integers_of(const at::Tensor& tensor);
std::int64_t wrap_axis(std::int64_t axis, std::int64_t rank);
/// [first, rank).
Shape axes_from(std::int64_t first, std::int64_t rank);
/// Indices as int64, the negative ones counted from `size`.
at::Tensor wrap_indices(const at::Tensor& indices, std::int64_t size);

// See Note [One precision policy]. These leave integers and undefined tensors as they are.
bool is_narrow(const at::Tensor& tensor);
at::Tensor wide(const at::Tensor& tensor);
/// Converts all the tensors to fp32 if any of them is fp32.
Tensors alike(Tensors tensors);
/// The type of a matmul of the two.
c10::ScalarType matmul_result(const at::Tensor& left, const at::Tensor& right);
/// Multiplies as NumPy's matmul does, with a result of the type that matmul_result() gives.
at::Tensor mixed_matmul(const at::Tensor& left, const at::Tensor& right);
/// `weight` is [out, in], or [in, out] if `transposed`. `bias` may be undefined. The rows of logits may be
/// apart.
at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, bool transposed,
                  Mode mode, bool gives_logits = false);
/// As the opset defines it.
at::Tensor softmax(const at::Tensor& input, std::int64_t axis, std::int64_t opset, bool logarithm = false);

}  // namespace shardrun::onnx
