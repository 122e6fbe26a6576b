#include "launcher/run/command_line.h"

#include <array>
#include <filesystem>
#include <fstream>
#include <optional>

#include <unistd.h>

#include "runtime/base/error.h"
#include "runtime/config/keys.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

bool is_executable(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0;
}

bool is_python_script(const fs::path& path) {
  std::error_code ignored;
  if (path.extension().string().starts_with(".py") || fs::exists(path / "__main__.py", ignored)) return true;
  if (!fs::is_regular_file(path, ignored)) return false;
  std::array<char, 128> start{};
  std::ifstream(path, std::ios::binary).getline(start.data(), start.size());
  const std::string_view line = start.data();
  if (line.starts_with("#!")) return !is_executable(path) && line.find("python") != std::string_view::npos;
  return !line.starts_with("\177ELF") && path.extension() != ".sh";
}

std::string find_python(const RunArguments& arguments, const Environment& environment, bool runs_here) {
  if (std::string chosen = variable(environment, "PYTHON_EXEC"); !chosen.empty()) {
    if (!runs_here || find_executable(chosen, environment)) return chosen;
    throw InputError("PYTHON_EXEC is {}, which is not a program", chosen);
  }
  if (arguments.has("venv_script")) return "python";
  for (const char* name : {"python", "python3"}) {
    if (const std::optional<std::string> found = find_executable(name, environment)) return *found;
  }
  if (!runs_here) return "python3";
  throw InputError(
      "found no python or python3 on PATH; activate the program's environment, or set PYTHON_EXEC");
}

std::string find_program(const std::string& name, const Environment& environment, bool runs_here) {
  if (const std::optional<std::string> found = find_executable(name, environment)) return *found;
  if (is_executable(name)) return "./" + name;
  if (!runs_here) return name;
  std::error_code ignored;
  if (fs::is_directory(name, ignored)) throw InputError("{} is a folder, not a program", name);
  if (fs::exists(name, ignored)) throw InputError("{0} is not executable; try `chmod +x {0}`", name);
  throw InputError("cannot find the program '{}', here or on PATH; for a Python module, put -m before it",
                   name);
}

}  // namespace

std::optional<std::string> find_executable(const std::string& name, const Environment& environment) {
  if (name.find('/') != std::string::npos) return is_executable(name) ? std::optional(name) : std::nullopt;
  for (const std::string& folder : config::split(variable(environment, "PATH"), ":")) {
    if (is_executable(fs::path(folder) / name)) return fs::absolute(fs::path(folder) / name);
  }
  return std::nullopt;
}

CommandLine command_line_of(const RunArguments& arguments, const Environment& environment, bool runs_here) {
  if (arguments.program.empty())
    throw InputError("no program was given; `shardrun run --help` has an example");
  const std::string& name = arguments.program.front();
  if (arguments.has("module")) {
    if (arguments.has("no_python")) throw InputError("give either --module or --no_python, not both");
    return {{find_python(arguments, environment, runs_here), "-u", "-m", name}, true};
  }
  if (name.ends_with(".json"))
    throw InputError("{0} is a job file; did you mean `shardrun train {0}`?", name);
  if (!arguments.has("run_path") && (arguments.has("no_python") || !is_python_script(name))) {
    return {{find_program(name, environment, runs_here)}, false};
  }
  std::error_code ignored;
  if (runs_here && !fs::exists(name, ignored)) throw InputError("the script {} does not exist", name);
  return {{find_python(arguments, environment, runs_here), "-u", name}, true};
}

}  // namespace shardrun::launcher
