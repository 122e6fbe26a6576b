#include "launcher/sites/forwarding.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>
#include <sstream>

#include "runtime/base/error.h"
#include "runtime/config/syntax.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

// DeepSpeed's five, and those that change what our own workers read or compute.
constexpr std::array kForwardedPrefixes = {"NCCL",     "PYTHON", "UCX", "MV2",  "MLFLOW",   "TORCH_",
                                           "PYTORCH_", "GLOO_",  "HF_", "OMP_", "SHARDRUN_"};

std::string trimmed(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t");
  if (first == std::string_view::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(" \t") - first + 1));
}

bool is_variable_name(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
  });
}

std::string unquoted(const std::string& value) {
  const bool quoted =
      value.size() >= 2 && value.front() == value.back() && (value[0] == '"' || value[0] == '\'');
  return quoted ? value.substr(1, value.size() - 2) : value;
}

void read_variables(const fs::path& path, Environment& variables) {
  std::istringstream lines(config::read_settings_file(path));
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    line = trimmed(line);
    if (line.empty() || line.starts_with('#')) continue;
    if (line.starts_with("export ")) line.erase(0, line.find(' '));
    const std::size_t equals = line.find('=');
    const std::string name = trimmed(line.substr(0, equals));
    // The line may hold a secret, so the message does not show it.
    if (equals == std::string::npos || !is_variable_name(name)) {
      throw InputError("{}, line {}: expected NAME=VALUE", path.string(), number);
    }
    variables[name] = unquoted(trimmed(line.substr(equals + 1)));
  }
}

}  // namespace

Environment forwarded_environment(const Environment& own) {
  Environment forwarded = own;
  std::erase_if(forwarded, [](const auto& entry) {
    return std::ranges::none_of(kForwardedPrefixes,
                                [&](const char* prefix) { return entry.first.starts_with(prefix); });
  });

  const bool named = !variable(own, "DS_ENV_FILE").empty();
  const fs::path name = named ? own.at("DS_ENV_FILE") : ".deepspeed_env";
  bool found = false;
  for (const fs::path& folder : {fs::path(variable(own, "HOME")), fs::current_path()}) {
    std::error_code ignored;
    if (!fs::is_regular_file(folder / name, ignored)) continue;
    read_variables(folder / name, forwarded);
    found = true;
  }
  if (named && !found) {
    throw InputError("DS_ENV_FILE is {}, which is neither in the home folder nor in the working folder",
                     name.string());
  }
  return forwarded;
}

}  // namespace shardrun::launcher
