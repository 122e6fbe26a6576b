// Answers each line of JSON on its input with one on its output.
//
// {"operators": true} lists the operators.
// {"graph": FILE} opens a graph for training, and describes its parameters and its program.
// {"graph": FILE, "inputs": [FILE...]} runs a graph on files of one tensor each. "narrow" is a 16-bit type
// for the float inputs whose places are in "narrowed"; then there is a backward pass too.

#include <iostream>
#include <map>
#include <string>

#include <nlohmann/json.hpp>

#include "runtime/onnx/file/reader.h"
#include "runtime/onnx/program/executor.h"
#include "runtime/onnx/trainable_graph.h"

namespace shardrun::onnx {
namespace {

using nlohmann::json;

json json_of(const at::Tensor& tensor) {
  const at::Tensor dense = wide(tensor.detach()).contiguous();
  std::string digits;
  for (const unsigned char byte :
       std::span(static_cast<const unsigned char*>(dense.const_data_ptr()), dense.nbytes())) {
    digits += "0123456789abcdef"[byte / 16];
    digits += "0123456789abcdef"[byte % 16];
  }
  return {{"type", c10::toString(dense.scalar_type())}, {"shape", dense.sizes().vec()}, {"bytes", digits}};
}

json counts_of(const Program& program) {
  std::map<std::string, int> counts;
  for (const Instruction& step : program.body.instructions)
    ++counts[std::string(step.op != nullptr ? step.op->name : "If")];
  return counts;
}

json describe(const std::string& file) {
  const TrainableGraph graph(file, {});
  json parameters = json::object();
  for (const auto& [name, tensor] : graph.compiled().weights) {
    parameters[name] = {{"numel", tensor->numel()}, {"decays", tensor->weight->decays}};
  }
  const Program& program = graph.compiled().program;
  return {{"parameters", parameters},
          {"steps", counts_of(program)},
          {"recomputes", Executor(program, c10::kCPU, /*recompute=*/true).recomputes()}};
}

json run(const json& request) {
  const Document document = read_document(request["graph"].get<std::string>());
  std::vector<std::string> wanted;
  wanted.reserve(document.graph.outputs.size());
  for (const ValueInfo& output : document.graph.outputs) wanted.push_back(output.name);
  const Executor executor(compile(flatten(document, wanted)), c10::kCPU);

  Executor::Named given;
  for (const json& file : request["inputs"]) {
    const std::string& name = document.graph.inputs.at(given.size()).name;
    given[name] = load(*read_tensor(file.get<std::string>()));
  }
  for (const std::size_t place : request.value("narrowed", std::vector<std::size_t>())) {
    at::Tensor& input = given.at(document.graph.inputs.at(place).name);
    input = input.to(request["narrow"] == "bf16" ? c10::kBFloat16 : c10::kHalf).requires_grad_();
  }
  json outputs = json::array();
  at::Tensor total;
  for (const at::Tensor& output : executor.run(given, {.training = true})) {
    if (output.requires_grad()) total = total.defined() ? total.add(output.sum()) : output.sum();
    outputs.push_back(json_of(output));
  }
  if (total.defined()) total.backward();
  return {{"outputs", outputs}, {"steps", counts_of(executor.program())}};
}

json answer(const json& request) try {
  if (request.contains("operators")) return {{"operators", supported_operators()}};
  return request.contains("inputs") ? run(request) : describe(request["graph"]);
} catch (const InputError& error) {
  return {{"refused", error.what()}};
} catch (const std::exception& error) {
  return {{"failure", error.what()}};
}

}  // namespace
}  // namespace shardrun::onnx

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    const nlohmann::json reply = shardrun::onnx::answer(nlohmann::json::parse(line));
    std::cout << reply.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace) << '\n' << std::flush;
  }
}
