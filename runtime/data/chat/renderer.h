#pragma once

#include <nlohmann/json_fwd.hpp>
#include <sys/types.h>

#include "runtime/base/descriptor.h"

namespace shardrun::data {

/// A Python process that runs chat templates in Jinja's sandbox. python/shardrun/chat/renderer.py defines the
/// requests and the answers.
class Renderer {
 public:
  /// Throws InputError if the installation has no Python.
  Renderer();
  Renderer(const Renderer&) = delete;
  Renderer& operator=(const Renderer&) = delete;
  ~Renderer();

  /// Blocks until the answer has come. Throws Error if the process has ended.
  nlohmann::json ask(const nlohmann::json& request);

 private:
  Descriptor socket_;
  pid_t process_ = -1;
};

}  // namespace shardrun::data
