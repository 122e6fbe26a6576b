#include "launcher/run/facade.h"

#include <filesystem>
#include <optional>

#include "launcher/run/command_line.h"
#include "runtime/base/error.h"
#include "runtime/base/python.h"

namespace shardrun::launcher {
namespace {

std::string before(const std::string& folder, const std::string& list) {
  return list.empty() ? folder : folder + ':' + list;
}

}  // namespace

std::string engine_of(const RunArguments& arguments) {
  std::string engine = arguments.has("engine") ? arguments.text("engine") : "auto";
  if (engine == "auto" || engine == "shardrun" || engine == "installed") return engine;
  throw InputError("--engine is '{}', but it must be auto, shardrun or installed", engine);
}

void offer_facade(Environment& variables, const Environment& own) {
  const std::string engine = variable(variables, kEngineVariable);
  if (engine == "installed") return;
  const std::optional<std::filesystem::path> package = python_package();
  if (!package && engine == "shardrun") {
    throw InputError("--engine is shardrun, but {} on {} was built or installed without its Python package",
                     own_program(), host_name());
  }
  if (!package) return;
  const std::string inherited = variable(variables.contains("PYTHONPATH") ? variables : own, "PYTHONPATH");
  variables["PYTHONPATH"] = before(*package / "startup", inherited);
  // Without a PATH, programs are sought in the system's default folders, which a new one would hide.
  if (!own.contains("PATH") || (engine == "auto" && find_executable("deepspeed", own))) return;
  variables["PATH"] = before(*package / "facade/bin", own.at("PATH"));
  variables["SHARDRUN_LAUNCHER"] = own_program();
}

}  // namespace shardrun::launcher
