#include "runtime/ops/attention.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <span>

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>

#include "runtime/base/error.h"
#include "runtime/base/profile.h"
#include "runtime/ops/operands.h"
#include "runtime/ops/registration.h"
#include "runtime/ops/threads.h"

namespace shardrun::ops {
namespace {

namespace cpu = kernels::cpu;
using at::Tensor;
using Optional = std::optional<Tensor>;

/// The kernels' view of tensors, with every check that they rely on.
class Description {
 public:
  Description(const AttentionOperands& operands, const AttentionRules& rules)
      : operands_("attention", c10::kCPU),
        type_(operands.query.scalar_type()),
        packed_(rules.starts.defined()) {
    const Tensor& query = operands.query;
    if (query.dim() != 4 || operands.key.dim() != 4)
      throw Error("attention: queries and keys must have 4 dimensions");
    pass_ = {.type = operands_.type_of("the queries", query),
             .rows = query.size(0),
             .heads = query.size(1),
             .key_heads = operands.key.size(1),
             .queries = query.size(2),
             .keys = operands.key.size(2),
             .width = query.size(3),
             .scale = static_cast<float>(rules.scale),
             .causal = rules.causal,
             .window = rules.window,
             .dropout = rules.dropout.for_kernel()};
    if (pass_.key_heads == 0 || pass_.heads % pass_.key_heads != 0) {
      throw Error("attention: {} heads of queries cannot share {} of keys", pass_.heads, pass_.key_heads);
    }
    query_shape_ = query.sizes().vec();
    key_shape_ = {pass_.rows, pass_.key_heads, pass_.keys, pass_.width};
    if (packed_) split_into_rows(rules);
    if (rules.mask.defined()) add_mask(rules.mask);
    pass_.operands = heads_of(operands);
    if (pass_.relative() && (pass_.causal || pass_.heads != pass_.key_heads || pass_.queries != pass_.keys)) {
      throw Error("attention: relative positions need a key for each query and head, and cannot be causal");
    }
  }

  void forward(const Tensor& output) {
    pass_.output = heads_of("the output", output, query_shape_);
    run(cpu_kernels().attention_forward, /*backward=*/false);
  }

  void backward(const Tensor& of_output, const AttentionOperands& gradients) {
    pass_.output = heads_of("the output's gradient", of_output, query_shape_);
    pass_.gradients = heads_of(gradients);
    const auto lacks = [](cpu::Heads operand, cpu::Heads gradient) { return operand.data && !gradient.data; };
    if (lacks(pass_.operands.position_query, pass_.gradients.position_query) ||
        lacks(pass_.operands.position_key, pass_.gradients.position_key)) {
      throw Error("attention: found no tensor for the positions' gradient");
    }
    run(cpu_kernels().attention_backward, /*backward=*/true);
  }

 private:
  void split_into_rows(const AttentionRules& rules) {
    const std::span starts(operands_.flat<std::int64_t>("the starts", rules.starts, rules.starts.numel()),
                           rules.starts.numel());
    const auto misfit = [&](std::int64_t start, std::int64_t end) {
      return end < start || end - start > rules.length;
    };
    if (pass_.rows != 1 || pass_.queries != pass_.keys || rules.mask.defined() || starts.empty() ||
        starts.front() != 0 || starts.back() != pass_.keys ||
        std::ranges::adjacent_find(starts, misfit) != starts.end()) {
      throw Error(
          "attention: the starts must cut one row of {} tokens, without a mask, into rows of up to {}",
          pass_.keys, rules.length);
    }
    pass_.starts = starts.data();
    pass_.rows = std::ssize(starts) - 1;
    pass_.queries = pass_.keys = rules.length;
  }

  void add_mask(const Tensor& mask) {
    std::vector<std::int64_t> each_key = mask.dim() == 0 ? std::vector<std::int64_t>(1) : mask.sizes().vec();
    each_key.back() = pass_.keys;
    mask_ = mask.to(c10::kFloat)
                .expand(each_key)
                .contiguous()
                .expand({pass_.rows, pass_.heads, pass_.queries, pass_.keys});
    pass_.mask = {operands_.start("the mask", mask_), mask_.stride(0), mask_.stride(1), mask_.stride(2)};
  }

  cpu::Heads heads_of(std::string_view name, const Tensor& tensor, c10::IntArrayRef shape) const {
    void* data = operands_.start(name, tensor);
    operands_.expect_type(name, tensor, type_);
    if (tensor.sizes() != shape || (shape[3] > 1 && tensor.stride(3) != 1)) {
      throw Error("attention: found {} with sizes {} and strides {}, not {} with contiguous heads", name,
                  c10::str(tensor.sizes()), c10::str(tensor.strides()), c10::str(shape));
    }
    return {data, packed_ ? 0 : tensor.stride(0), tensor.stride(1), tensor.stride(2)};
  }

  cpu::AttentionOperands heads_of(const AttentionOperands& all) const {
    const auto positions = [&](const Tensor& tensor) {
      return tensor.defined()
                 ? heads_of("the positions", tensor, {1, pass_.heads, 2 * pass_.keys - 1, pass_.width})
                 : cpu::Heads();
    };
    return {heads_of("the queries", all.query, query_shape_), heads_of("the keys", all.key, key_shape_),
            heads_of("the values", all.value, key_shape_), positions(all.position_query),
            positions(all.position_key)};
  }

  /// Each task is one key head of one row. With relative positions it takes all rows, since their gradients
  /// are sums over the rows.
  void run(decltype(cpu::Kernels::attention_forward) kernel, bool backward) const {
    const bool whole = pass_.relative();
    const std::int64_t tasks = (whole ? 1 : pass_.rows) * pass_.key_heads;
    const std::int64_t threads = std::min<std::int64_t>(at::get_num_threads(), tasks);
    const std::int64_t numel = cpu::AttentionLayout(pass_.keys, pass_.width, whole, backward).numel;
    // Whole vectors are computed from the unused ends of rows too, where a subnormal would be slow.
    const Tensor workspaces = at::zeros({threads, numel}, c10::kFloat);
    auto* const memory = workspaces.data_ptr<float>();
    // Rows differ in length, so each thread takes the next task.
    std::atomic<std::int64_t> next = 0;
    parallel_for(0, threads, 1, [&](std::int64_t thread, std::int64_t /*end*/) {
      for (std::int64_t task = next++; task < tasks; task = next++) {
        const std::int64_t row = task / pass_.key_heads;
        kernel(pass_, {row, whole ? pass_.rows : row + 1}, task % pass_.key_heads, memory + thread * numel);
      }
    });
  }

  Operands operands_;
  c10::ScalarType type_;
  bool packed_;
  std::vector<std::int64_t> query_shape_;
  std::vector<std::int64_t> key_shape_;
  Tensor mask_;
  cpu::Attention pass_;
};

std::vector<Tensor> as_list(const AttentionOperands& operands) {
  return {operands.query, operands.key, operands.value, operands.position_query, operands.position_key};
}

AttentionOperands from_list(at::TensorList list) {
  return {list.at(0), list.at(1), list.at(2), list.at(3), list.at(4)};
}

/// Runs the backward pass, or the forward pass if `gradients` is empty.
void run_attention(at::TensorList operands, double scale, double dropout, std::int64_t seed, bool causal,
                   std::int64_t window, const Optional& mask, const Optional& starts, std::int64_t length,
                   const Tensor& output, at::TensorList gradients) {
  const profile::Span span(gradients.empty() ? "attention" : "attention backward");
  Description description(from_list(operands), {scale, Dropout{dropout, seed}, causal, window,
                                                mask.value_or(Tensor()), starts.value_or(Tensor()), length});
  gradients.empty() ? description.forward(output) : description.backward(output, from_list(gradients));
}

const Operator<run_attention> kAttention(
    "attention(Tensor[] operands, float scale, float dropout, int seed, bool causal, int window, Tensor? "
    "mask, "
    "Tensor? starts, int length, Tensor(a!) output, Tensor(b!)[] gradients) -> ()");

void call(const AttentionOperands& operands, const AttentionRules& rules, const Tensor& output,
          at::TensorList gradients) {
  kAttention(as_list(operands), rules.scale, rules.dropout.probability, rules.dropout.seed, rules.causal,
             rules.window, if_defined(rules.mask), if_defined(rules.starts), rules.length, output, gradients);
}

}  // namespace

void attention_forward(const AttentionOperands& operands, const AttentionRules& rules, const Tensor& output) {
  call(operands, rules, output, {});
}

void attention_backward(const AttentionOperands& operands, const AttentionRules& rules,
                        const Tensor& of_output, const AttentionOperands& gradients) {
  call(operands, rules, of_output, as_list(gradients));
}

std::int64_t attention_workspace_bytes(std::int64_t length, std::int64_t head_width, bool relative) {
  return 4 * cpu::AttentionLayout(length, head_width, relative, /*backward=*/true).numel;
}

}  // namespace shardrun::ops
