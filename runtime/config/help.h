#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/config/keys.h"

/// Lays out `--help` for a terminal that is `width` columns wide.
namespace shardrun::config {

struct HelpRow {
  std::string heading;
  /// Such as "--rank" and "N".
  std::string name;
  std::string value;
  std::string text;
};

/// What the help calls a value of this type; empty for a switch.
std::string placeholder(const Type& type);

/// The key's meaning, choices and default.
std::string help_text(const Key& key);

/// `start` and then the words of `text`, in lines of which the later ones are indented as far as `start` is
/// long. A word that is too long has a line to itself.
std::string wrapped(const std::string& start, std::string_view text, int width);

/// Two columns, with an empty line and a heading wherever the heading changes.
std::string help_table(const std::vector<HelpRow>& rows, int width);

/// The job keys that have an effect: first those that most jobs need, and then the others by group.
std::string job_keys_help(int width);

}  // namespace shardrun::config
