#pragma once

#include <string>
#include <vector>

namespace shardrun::launcher {

struct Completions {
  std::string command;
  /// Offered for a word that begins with a dash; other words are files.
  std::vector<std::string> flags;
};

/// A script for `shell`, which is bash or zsh.
std::string completion_script(const std::string& shell, const std::vector<Completions>& commands);

}  // namespace shardrun::launcher
