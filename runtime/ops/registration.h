#pragma once

#include <string>
#include <string_view>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

// A kernel runs inside an operator, so that the engine's interceptor sees its arguments.
namespace shardrun::ops {

template <auto kRun>
class Operator;

/// Registers `kRun` as shardrun::SCHEMA, for every device and outside autograd.
template <typename Result, typename... Parameters, Result (*kRun)(Parameters...)>
class Operator<kRun> {
 public:
  explicit Operator(std::string_view schema)
      : library_(torch::Library::FRAGMENT, "shardrun", std::nullopt, __FILE__, __LINE__),
        handle_(define(schema)) {}

  Result operator()(Parameters... arguments) const {
    const c10::NoGradGuard no_grad;
    return handle_.call(arguments...);
  }

 private:
  using Signature = Result(Parameters...);

  c10::TypedOperatorHandle<Signature> define(std::string_view schema) {
    library_.def(std::string(schema).c_str(),
                 torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(kRun)));
    const std::string name = std::string("shardrun::").append(schema.substr(0, schema.find('(')));
    return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "").typed<Signature>();
  }

  torch::Library library_;
  c10::TypedOperatorHandle<Signature> handle_;
};

/// What a `Tensor?` argument is given for a tensor that may be undefined.
inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

}  // namespace shardrun::ops
