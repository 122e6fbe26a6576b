#pragma once

#include <exception>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include <ATen/core/Tensor.h>
#include <nlohmann/json_fwd.hpp>

// Note [Hosted models]
// A model that is not built in is computed by transformers, so its worker has to be a Python process. Workers
// start as a plain program, which needs no Python. One that finds such a model throws NeedsPython, and then
// replaces itself with Python (worker/train/python_process.h). That loads the same worker as a library, runs
// it from the start, and answers its calls in python/shardrun/worker. A call is JSON and named tensors, so
// one library serves every version of Python.
namespace shardrun::hosted {

using Tensors = std::map<std::string, at::Tensor>;
/// These two are repeated in python/binding.cpp.
using Packet = std::pair<std::string, Tensors>;
using Python = std::function<Packet(const Packet&)>;

class NeedsPython : public std::exception {
 public:
  const char* what() const noexcept override { return "the model needs a worker that runs in Python"; }
};

/// For a worker in a Python process, before anything else.
void set_python(Python python);

/// Calls a method of the Python object with this number; 0 is the module `calls`. `tensors` are more
/// arguments, and are replaced by the tensors among the results. Throws NeedsPython in a plain worker, and
/// InputError or Error for an exception in Python.
nlohmann::json call(int object, const char* method, const nlohmann::json& arguments,
                    Tensors* tensors = nullptr);

}  // namespace shardrun::hosted
