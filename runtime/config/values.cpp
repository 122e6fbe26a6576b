#include "runtime/config/values.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <set>

#include <fmt/ranges.h>
#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/syntax.h"

namespace shardrun::config {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

/// Empty for an object or an array.
std::string scalar_text(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_boolean()) return value.dump();
  return value.is_number() ? fmt::format("{}", value.get<double>()) : "";
}

std::optional<std::string> find_word(std::string_view words, const std::string& wanted) {
  for (const std::string& word : split(words)) {
    if (lower_case(word) == lower_case(wanted)) return word;
  }
  return std::nullopt;
}

std::string checked_number(const Type& type, const Json& value, const std::string& source) {
  const std::optional<double> number = parse_number(scalar_text(value));
  if (!number || (type.shape == Shape::kInteger && *number != std::floor(*number)) ||
      (type.excludes_min ? *number <= type.min : *number < type.min) ||
      (type.excludes_max ? *number >= type.max : *number > type.max)) {
    refuse(type, value, source);
  }
  // Adding zero turns -0 into 0.
  return fmt::format("{}", *number + 0.0);
}

std::string checked_choice(const Type& type, const Json& value, const std::string& source) {
  const std::string text = fmt::format("{}", fmt::join(split(scalar_text(value)), " "));
  if (const auto choice = find_word(type.choices, text)) return *choice;
  if (const std::optional<bool> truth = parse_boolean(text)) {
    if (const auto choice = find_word(type.choices, *truth ? "true" : "false")) return *choice;
    // YAML reads a bare `no` as false, and files made from YAML carry that on.
    if (const auto choice = find_word(type.choices, "no"); choice && !*truth) return *choice;
  }
  if (find_word(type.refused, text)) {
    throw InputError("{} is {}, which is not supported; use {}", source, show(value), describe(type));
  }
  const std::optional<std::string> meant = close_match(text, split(type.choices));
  if (!meant) refuse(type, value, source);
  throw InputError("{} is {}, but it must be {}; the nearest is {}", source, show(value), describe(type),
                   *meant);
}

std::string checked_list(const Type& type, const Json& value, const std::string& source) {
  const bool words = type.shape == Shape::kChoices;
  if (const std::optional<bool> truth = parse_boolean(scalar_text(value)); truth && words) {
    return *truth ? "true" : "";
  }
  std::vector<std::string> items;
  for (const Json& item : value.is_array() ? value : Json::array({value})) {
    if (!item.is_string() && !item.is_number()) refuse(type, value, source);
    for (const std::string& piece : split(scalar_text(item), words ? ", " : value.is_array() ? "\n" : ",")) {
      items.push_back(words ? checked_choice(type, piece, source) : piece);
    }
  }
  return fmt::format("{}", fmt::join(items, "\n"));
}

void collect_files(const fs::path& found, fs::path::const_iterator part, fs::path::const_iterator end,
                   std::set<std::string>& files) {
  std::error_code failure;
  if (part == end) {
    // A broken link stays, to be refused by name.
    if (!fs::is_directory(found, failure)) files.insert(found.string());
    return;
  }
  const auto next = std::next(part);
  if (fs::exists(found / *part, failure)) return collect_files(found / *part, next, end, files);
  const bool any_depth = *part == "**";
  if (any_depth && next != end) collect_files(found, next, end, files);
  for (const fs::directory_entry& entry : fs::directory_iterator(found, failure)) {
    if (::fnmatch(part->c_str(), entry.path().filename().c_str(), FNM_PERIOD) != 0) continue;
    if (!any_depth || next == end) collect_files(entry.path(), next, end, files);
    if (any_depth && !entry.is_symlink(failure)) collect_files(entry.path(), part, end, files);
  }
}

/// The files that `pattern` names, sorted. Its parts may have *, ? and [...], and ** is any depth of folders.
/// A part that exists as it is written is no pattern. As in a shell, hidden names match only a leading dot.
std::vector<fs::path> matching_files(const fs::path& pattern) {
  std::set<std::string> files;
  collect_files({}, pattern.begin(), pattern.end(), files);
  return {files.begin(), files.end()};
}

std::string checked_files(const Type& type, const Json& value, const std::string& source,
                          const fs::path& folder) {
  std::vector<std::string> files;
  for (const Json& item : value.is_array() ? value : Json::array({value})) {
    const std::string text = scalar_text(item);
    if (!item.is_string() || text.empty() || text.find('\0') != std::string::npos)
      refuse(type, value, source);
    const bool several = !value.is_array() && matching_files(absolute_path(text, folder)).empty();
    for (const std::string& name : several ? split(text, ",") : std::vector{text}) {
      const fs::path pattern = absolute_path(name, folder);
      const std::vector<fs::path> found = matching_files(pattern);
      // What names no file is refused with the other paths.
      if (found.empty()) files.push_back(pattern.string());
      for (const fs::path& file : found) files.push_back(file.string());
    }
  }
  const auto ambiguous = [](const std::string& file) { return split(file, "\n") != std::vector{file}; };
  if (const auto odd = std::ranges::find_if(files, ambiguous); odd != files.end()) {
    throw InputError("{} names {:?}, which has a line break or ends in a space; rename it", source, *odd);
  }
  if (files.empty()) refuse(type, value, source);
  return fmt::format("{}", fmt::join(files, "\n"));
}

bool could_be_hub_id(const std::string& name) {
  const auto allowed = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
  };
  return std::ranges::all_of(name, allowed) && std::ranges::count(name, '/') <= 1 && !name.starts_with('.') &&
         !name.starts_with('/') && !name.ends_with('/') && !name.ends_with(".json") &&
         !name.ends_with(".onnx") && !name.ends_with(".safetensors");
}

std::string checked_model(const std::string& name, const std::string& source, const fs::path& folder) {
  const fs::path path = absolute_path(name, folder);
  if (path_exists(path)) return path.string();
  if (!could_be_hub_id(name)) {
    throw InputError("{} is \"{}\", but {} does not exist; name a folder, or a hub id such as owner/name",
                     source, name, path.string());
  }
  return name;
}

}  // namespace

void refuse(const Type& type, const Json& value, const std::string& source) {
  throw InputError("{} is {}, but it must be {}", source, show(value), describe(type));
}

std::string checked_value(const Type& type, const Json& value, const std::string& source,
                          const fs::path& folder) {
  std::string text = scalar_text(value);
  switch (type.shape) {
    case Shape::kAny:
      return text;
    case Shape::kBoolean:
      if (const std::optional<bool> truth = parse_boolean(text)) return *truth ? "true" : "false";
      break;
    case Shape::kInteger:
    case Shape::kNumber:
    case Shape::kPair:
      return checked_number(type, value, source);
    case Shape::kText:
      if (value.is_string() || value.is_number()) return text;
      break;
    case Shape::kPath:
    case Shape::kModel:
      if (!value.is_string() || text.find('\0') != std::string::npos) break;
      return type.shape == Shape::kPath ? absolute_path(text, folder).string()
                                        : checked_model(text, source, folder);
    case Shape::kFiles:
      return checked_files(type, value, source, folder);
    case Shape::kList:
    case Shape::kChoices:
      return checked_list(type, value, source);
    case Shape::kChoice:
      return checked_choice(type, value, source);
    case Shape::kBlock:
    case Shape::kDocument:
      break;
  }
  refuse(type, value, source);
}

Json parse_assignments(const std::string& text, const std::string& source) {
  Json members = Json::object();
  for (const std::string& assignment : split(text, ",")) {
    const std::vector<std::string> sides = split(assignment, "=");
    if (sides.size() != 2 || members.contains(sides[0])) {
      throw InputError("{} is \"{}\", but it must be like key=value,key=value, with each key once", source,
                       text);
    }
    members[sides[0]] = sides[1];
  }
  return members;
}

bool is_neutral(const Key& key, const Json& value) {
  if (value.is_object() && value.contains("enabled")) {
    const std::string enabled = scalar_text(value["enabled"]);
    return enabled == "auto" || parse_boolean(enabled) == false;
  }
  // Each kind of compression has its switch one level down, beside settings that the switch governs.
  if (value.contains("shared_parameters")) return is_neutral(key, value["shared_parameters"]);
  if (value.is_structured()) {
    return std::ranges::all_of(value, [&](const Json& item) { return is_neutral(key, item); });
  }
  const std::string text = scalar_text(value);
  if (text.empty() || text == "auto" || find_word(key.fallback, text)) return true;
  if (const std::optional<double> number = parse_number(text);
      number && find_word(key.fallback, fmt::format("{}", *number))) {
    return true;
  }
  const std::optional<bool> truth = parse_boolean(text);
  return truth && find_word(key.fallback, *truth ? "true" : "false");
}

std::string show(const Json& value) {
  constexpr std::size_t kLongest = 80;
  const std::string text =
      value.is_number() ? scalar_text(value) : value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

fs::path absolute_path(const std::string& path, const fs::path& folder) {
  const char* home = std::getenv("HOME");
  const bool from_home = home != nullptr && (path == "~" || path.starts_with("~/"));
  fs::path whole;
  for (const fs::path& part : fs::absolute(from_home ? fs::path(home + path.substr(1)) : folder / path)) {
    std::error_code ignored;
    if (part == ".." && !fs::is_symlink(whole, ignored) && whole.filename() != "..") {
      whole = whole.parent_path();
    } else if (part != "." && !part.empty()) {
      whole /= part;
    }
  }
  return whole;
}

bool path_exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

}  // namespace shardrun::config
