#include "runtime/hosted/python_call.h"

#include <c10/util/Exception.h>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"

namespace shardrun::hosted {
namespace {

/// Never destroyed, since that would need the interpreter.
const Python* host = nullptr;

[[noreturn]] void rethrow(const std::string& kind, const std::string& message) {
  if (kind == "input") throw InputError("{}", message);
  if (kind == "peer") throw PeerError("{}", message);
  TORCH_CHECK_WITH(OutOfMemoryError, kind != "memory", message);
  throw Error("{}", message);
}

}  // namespace

void set_python(Python python) { host = new Python(std::move(python)); }

nlohmann::json call(int object, const char* method, const nlohmann::json& arguments, Tensors* tensors) {
  if (host == nullptr) throw NeedsPython();
  const nlohmann::json request{{"object", object}, {"method", method}, {"arguments", arguments}};
  auto [text, results] = (*host)({request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace),
                                  tensors != nullptr ? *tensors : Tensors()});
  nlohmann::json reply = nlohmann::json::parse(text);
  if (reply.contains("error")) rethrow(reply.at("kind"), reply.at("error"));
  if (tensors != nullptr) *tensors = std::move(results);
  return std::move(reply.at("result"));
}

}  // namespace shardrun::hosted
