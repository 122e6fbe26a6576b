#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/config/syntax.h"

namespace shardrun::config {

nlohmann::json parse_yaml(const std::string& /*text*/, const std::string& name) {
  throw InputError(
      "cannot read {}: a build with SHARDRUN_ENGINE_ONLY has no YAML reader; give the file as JSON", name);
}

}  // namespace shardrun::config
