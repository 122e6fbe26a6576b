#include "launcher/sites/forwarding.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <sstream>

#include <wordexp.h>

#include "launcher/system/this_host.h"
#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/syntax.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

// DeepSpeed's five, and those that change what our own workers read or compute.
constexpr std::array kForwardedPrefixes = {"NCCL",     "PYTHON", "UCX", "MV2",  "MLFLOW",   "TORCH_",
                                           "PYTORCH_", "GLOO_",  "HF_", "OMP_", "SHARDRUN_"};

bool is_variable_name(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
  });
}

/// As a shell reads it between double quotes, which is where DeepSpeed puts it. A value in single quotes is
/// text. Unset if it has a command or a mistake.
std::optional<std::string> expanded(std::string value) {
  const char quote = value.size() >= 2 && value.front() == value.back() ? value.front() : '\0';
  if (quote == '"' || quote == '\'') value = value.substr(1, value.size() - 2);
  if (quote == '\'' || value.find_first_of("$`") == std::string::npos) return value;
  std::string word = "\"";
  for (const char letter : value) {
    if (letter == '"' && word.back() != '\\') word += '\\';
    word += letter;
  }
  wordexp_t words{};
  if (::wordexp((word + '"').c_str(), &words, WRDE_NOCMD) != 0) return std::nullopt;
  value = words.we_wordc > 0 ? words.we_wordv[0] : "";
  ::wordfree(&words);
  return value;
}

void read_exports_of(const fs::path& path, std::vector<std::string>& exports) {
  std::istringstream lines(config::read_settings_file(path));
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    line = std::string(trimmed(line));
    if (line.empty() || line.starts_with('#')) continue;
    if (line.starts_with("export ")) line.erase(0, line.find(' '));
    const std::size_t equals = line.find('=');
    const std::string name(trimmed(line.substr(0, equals)));
    // The line may hold a secret, so the message does not show it.
    if (equals == std::string::npos || !is_variable_name(name)) {
      throw InputError("{}, line {}: expected NAME=VALUE", path.string(), number);
    }
    const std::string value(trimmed(line.substr(equals + 1)));
    if (!expanded(value)) {
      throw InputError(
          "{}, line {}: the value of {} has a command or a broken ${{...}}; put it in single quotes to keep "
          "it as text, or set it in a venv_script",
          path.string(), number, name);
    }
    exports.push_back(fmt::format("{}={}", name, value));
  }
}

}  // namespace

Environment forwarded_environment(const Environment& own) {
  Environment forwarded = own;
  std::erase_if(forwarded, [](const auto& entry) {
    return std::ranges::none_of(kForwardedPrefixes,
                                [&](const char* prefix) { return entry.first.starts_with(prefix); });
  });
  return forwarded;
}

std::vector<std::string> read_exports(const Environment& own) {
  std::vector<std::string> exports;
  const bool named = !variable(own, "DS_ENV_FILE").empty();
  const fs::path name = named ? own.at("DS_ENV_FILE") : ".deepspeed_env";
  bool found = false;
  // Each file once, as a line may add to its own variable.
  std::vector<fs::path> files = {variable(own, "HOME") / name, fs::current_path() / name};
  std::error_code ignored;
  if (fs::equivalent(files.front(), files.back(), ignored)) files.pop_back();
  for (const fs::path& file : files) {
    if (!fs::is_regular_file(file, ignored)) continue;
    read_exports_of(file, exports);
    found = true;
  }
  if (named && !found) {
    throw InputError("DS_ENV_FILE is {}, which is neither in the home folder nor in the working folder",
                     name.string());
  }
  return exports;
}

void remove_exports(std::vector<std::string>& exports, const std::string& name) {
  std::erase_if(exports, [&](const std::string& line) { return line.starts_with(name + '='); });
}

void apply_exports(const std::vector<std::string>& exports) {
  // Bash has it without exporting it.
  if (!exports.empty()) ::setenv("HOSTNAME", host_name().c_str(), /*overwrite=*/0);
  for (const std::string& line : exports) {
    const std::string name = line.substr(0, line.find('='));
    const std::optional<std::string> value = expanded(line.substr(name.size() + 1));
    if (!value)
      throw InputError("the value of {} in .deepspeed_env cannot be expanded on {}", name, host_name());
    ::setenv(name.c_str(), value->c_str(), /*overwrite=*/1);
  }
}

}  // namespace shardrun::launcher
