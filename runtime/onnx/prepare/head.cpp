#include "runtime/onnx/prepare/head.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "runtime/models/origin.h"

namespace shardrun::onnx {
namespace {

class Builder {
 public:
  explicit Builder(Graph& graph) : graph_(graph) {
    for (const TensorPtr& tensor : graph.initializers) taken_.insert(tensor->name);
    for (const ValueInfo& input : graph.inputs) taken_.insert(input.name);
    for (const Node& node : graph.nodes) taken_.insert(node.outputs.begin(), node.outputs.end());
  }

  std::string unique(std::string name) {
    while (!taken_.insert(name).second) name.insert(0, "new_");
    return name;
  }

  std::string store(TensorPtr tensor) {
    tensor->name = unique(tensor->name);
    return graph_.initializers.emplace_back(std::move(tensor))->name;
  }

  std::string add(const std::string& op, std::vector<std::string> inputs,
                  std::vector<Attribute> attributes = {}, const std::string& output = "") {
    const std::string name =
        unique(output.empty() ? "/pooling/" + op + std::to_string(graph_.nodes.size()) : output);
    graph_.nodes.push_back({op, std::move(inputs), {name}, std::move(attributes)});
    return name;
  }

  std::string cast(const std::string& value, DataType type) {
    return add("Cast", {value}, {integer_attribute("to", static_cast<int>(type))});
  }

  std::string integer(const std::string& name, std::int64_t value) {
    return store(integer_tensor(name, {}, std::array{value}));
  }

 private:
  Graph& graph_;
  std::set<std::string> taken_;
};

/// [batch, length], and not zero at real tokens. Empty if nothing tells them from the padding.
std::string real_tokens(Builder& build, const Signature& signature, std::int64_t pad_id) {
  if (const ValueInfo* mask = signature.find(Feed::kMask)) return mask->name;
  const ValueInfo* ids = signature.find(Feed::kIds);
  if (ids == nullptr) return "";
  const std::string wide_ids = build.cast(ids->name, DataType::kInt64);
  return build.add("Not", {build.add("Equal", {wide_ids, build.integer("pooling.pad_id", pad_id)})});
}

/// GlobalAveragePool, unlike the reductions, is spelled alike in all opsets.
std::string mean_over_tokens(Builder& build, const std::string& states, const std::string& real) {
  const std::string by_channel = build.add("Transpose", {states}, {integers_attribute("perm", {0, 2, 1})});
  if (real.empty()) return build.add("Flatten", {build.add("GlobalAveragePool", {by_channel})});
  const std::string shape = build.store(integer_tensor("pooling.shape", {3}, Shape{0, 1, -1}));
  const std::string weights = build.add("Reshape", {build.cast(real, DataType::kFloat), shape});
  const std::string tiny =
      build.store(float_tensor("pooling.epsilon", {}, std::array{1e-12F}, DataType::kFloat));
  const std::string share = build.add("Add", {build.add("GlobalAveragePool", {weights}), tiny});
  const std::string mean = build.add("GlobalAveragePool", {build.add("Mul", {by_channel, weights})});
  return build.add("Flatten", {build.add("Div", {mean, share})});
}

}  // namespace

void add_head(Graph& graph, const Signature& signature, const Features& features,
              const HeadOptions& options) {
  Builder build(graph);
  std::string pooled = build.cast(features.name, DataType::kFloat);
  if (features.per_token && options.pooling == config::Pooling::kMean) {
    pooled = mean_over_tokens(build, pooled, real_tokens(build, signature, options.pad_id));
  } else if (features.per_token) {
    pooled =
        build.add("Gather", {pooled, build.integer("pooling.position", 0)}, {integer_attribute("axis", 1)});
  }
  const auto parameter = [&](const ParameterShape& shape, const models::Origin& origin) {
    std::vector<float> values(shape.numel());
    models::fill_fresh(shape, origin, options.seed, 0, values);
    const std::string name = build.store(float_tensor(shape.name, shape.shape, values, DataType::kFloat));
    if (!graph.declared.empty()) graph.declared[name] = true;
    return name;
  };
  const std::string weight = parameter({"classifier.weight", {options.outputs, features.width}},
                                       {.fill = models::Fill::kNormal, .deviation = 0.02});
  const std::string bias = parameter({"classifier.bias", {options.outputs}}, {});
  const std::string logits =
      build.add("Gemm", {pooled, weight, bias}, {integer_attribute("transB", 1)}, "logits");
  const auto& input_shape = signature.main().shape;
  graph.outputs.insert(graph.outputs.begin(),
                       value_info(logits, DataType::kFloat,
                                  {input_shape ? input_shape->front() : Dimension(), {options.outputs}}));
}

std::optional<Features> remove_last_layer(Graph& graph, const std::string& output) {
  const Wiring wiring(graph.nodes);
  const Node* layer = wiring.maker(output);
  if (layer == nullptr || layer->op != "Gemm" || layer->inputs.size() < 2 || !wiring.uses(output).empty())
    return std::nullopt;
  const auto weight = std::ranges::find(graph.initializers, layer->inputs[1], &Tensor::name);
  if (layer->integer("transA", 0) == 1 || weight == graph.initializers.end() || (*weight)->shape.size() != 2)
    return std::nullopt;
  Features features{layer->inputs[0], (*weight)->shape[layer->integer("transB", 0) == 1 ? 1 : 0]};

  std::set<std::string> gone{output};
  for (const TensorPtr& tensor : graph.initializers) {
    const std::vector<Wiring::Use>& uses = wiring.uses(tensor->name);
    if (uses.size() == 1 && uses[0].node == layer && uses[0].input > 0) gone.insert(tensor->name);
  }
  std::erase_if(graph.nodes, [&](const Node& node) { return std::ranges::count(node.outputs, output) > 0; });
  std::erase_if(graph.initializers, [&](const TensorPtr& tensor) { return gone.contains(tensor->name); });
  for (std::vector<ValueInfo>* infos : {&graph.inputs, &graph.outputs, &graph.values}) {
    std::erase_if(*infos, [&](const ValueInfo& info) { return gone.contains(info.name); });
  }
  return features;
}

}  // namespace shardrun::onnx
