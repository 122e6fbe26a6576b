#include <utility>

#include <torch/nn/module.h>

#include "shardrun/engine.h"

namespace shardrun {
namespace {

std::vector<NamedTensor> named(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  std::vector<NamedTensor> result;
  result.reserve(tensors.size());
  for (const auto& item : tensors) result.push_back({item.key(), item.value()});
  return result;
}

}  // namespace

Engine::Engine(torch::nn::Module& module, const Config& config, std::vector<ParameterGroup> groups)
    : Engine({.parameters = named(module.named_parameters()),
              .buffers = [&module] { return named(module.named_buffers()); }},
             config, std::move(groups)) {
  for (const at::Tensor& buffer : module.buffers()) {
    // Running statistics in another 16-bit type would drag their layer down to it.
    const c10::ScalarType type = buffer.scalar_type();
    const bool widen = (type == at::kHalf || type == at::kBFloat16) && type != config.dtype();
    buffer.set_data(buffer.to(join().device, widen ? at::kFloat : type));
  }
  for (const at::Tensor& parameter : module.parameters()) {
    if (!parameter.is_floating_point()) parameter.set_data(cast(parameter));
  }
}

}  // namespace shardrun
