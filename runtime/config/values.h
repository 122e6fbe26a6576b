#pragma once

#include <filesystem>
#include <string>

#include <nlohmann/json_fwd.hpp>

#include "runtime/config/keys.h"

namespace shardrun::config {

/// The value in the one spelling that an Entry holds. Numbers and booleans may come as text, as they do
/// from flags and YAML. Throws InputError, naming `source`.
std::string checked_value(const Type& type, const nlohmann::json& value, const std::string& source,
                          const std::filesystem::path& folder);

/// Throws an InputError that says what the value must be.
[[noreturn]] void refuse(const Type& type, const nlohmann::json& value, const std::string& source);

/// The object that "key=value,key=value" stands for. Throws InputError, naming `source`.
nlohmann::json parse_assignments(const std::string& text, const std::string& source);

/// Whether a value of an unsupported key asks for nothing.
bool is_neutral(const Key& key, const nlohmann::json& value);

/// Shortened, for messages.
std::string show(const nlohmann::json& value);

/// Expands a leading "~/".
std::filesystem::path absolute_path(const std::string& path, const std::filesystem::path& folder);

/// False, not an exception, for a name that is too long or a folder that cannot be searched.
bool path_exists(const std::filesystem::path& path);

}  // namespace shardrun::config
