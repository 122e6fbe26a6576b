#include "runtime/hub/settings.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <regex>

#include <pwd.h>

#include "runtime/base/text.h"

namespace shardrun::hub {
namespace {

/// The first of the variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names, const std::string& otherwise = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return otherwise;
}

/// As Python's expanduser.
std::string with_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const std::size_t end = std::min(path.find('/'), path.size());
  if (end == 1) return variable({"HOME"}, ".") + path.substr(end);
  const passwd* user = ::getpwnam(path.substr(1, end - 1).c_str());
  return user != nullptr ? user->pw_dir + path.substr(end) : path;
}

/// As Python's expandvars, which leaves a name that is not set.
std::string with_variables(std::string rest) {
  const std::regex reference(R"(\$(?:(\w+)|\{([^}]*)\}))");
  std::string path;
  for (std::smatch match; std::regex_search(rest, match, reference); rest = match.suffix()) {
    const char* value = std::getenv((match.str(1) + match.str(2)).c_str());
    path += match.prefix().str() + (value != nullptr ? value : match.str());
  }
  return path + rest;
}

std::filesystem::path path_variable(std::initializer_list<const char*> names,
                                    const std::filesystem::path& otherwise) {
  return with_variables(with_home(variable(names, otherwise)));
}

bool switched_on(std::initializer_list<const char*> names) {
  const std::string value = lower_case(variable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::chrono::seconds timeout(const char* name) {
  const long seconds = std::strtol(variable({name}).c_str(), nullptr, 10);
  return std::chrono::seconds(seconds > 0 ? std::min(seconds, 3600L) : 10);
}

std::string find_token(const std::filesystem::path& home) {
  if (switched_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) std::ifstream(path_variable({"HF_TOKEN_PATH"}, home / "token")) >> token;
  // A line end in it would start another header.
  std::erase_if(token, [](unsigned char c) { return c <= ' '; });
  return token;
}

}  // namespace

Settings settings_from_environment() {
  const auto home = path_variable({"HF_HOME"}, path_variable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  std::string endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  return {.endpoint = endpoint,
          .cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
          .token = find_token(home),
          .offline = switched_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
          .datasets_offline = switched_on({"HF_DATASETS_OFFLINE"}),
          // libcurl reads every proxy variable but this spelling of this one.
          .proxy = endpoint.starts_with("http://") && variable({"http_proxy"}).empty()
                       ? variable({"HTTP_PROXY"})
                       : "",
          .ca_file = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
          .ca_folder = variable({"SSL_CERT_DIR"}),
          .metadata_timeout = timeout("HF_HUB_ETAG_TIMEOUT"),
          .download_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace shardrun::hub
