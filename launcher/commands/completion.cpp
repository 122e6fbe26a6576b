#include "launcher/commands/completion.h"

#include <fmt/ranges.h>

namespace shardrun::launcher {
namespace {

constexpr const char* kBash = R"sh(_shardrun() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} offered=
  if ((COMP_CWORD == 1)); then
    offered='{0} --help --version'
  elif [[ $word == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{1}    esac
  fi
  COMPREPLY=($(compgen -W "$offered" -- "$word"))
}}
complete -o default -F _shardrun shardrun
)sh";

constexpr const char* kZsh = R"sh(#compdef shardrun
_shardrun() {{
  local offered=
  if ((CURRENT == 2)); then
    offered='{0} --help --version'
  elif [[ $words[CURRENT] == -* ]]; then
    case $words[2] in
{1}    esac
  else
    _files
    return
  fi
  compadd -- ${{=offered}}
}}
if [[ $funcstack[1] == _shardrun ]]; then _shardrun "$@"; else compdef _shardrun shardrun; fi
)sh";

}  // namespace

std::string completion_script(const std::string& shell, const std::vector<Completions>& commands) {
  std::vector<std::string> names;
  std::string cases;
  for (const auto& [command, flags] : commands) {
    names.push_back(command);
    cases += fmt::format("      {}) offered='{}' ;;\n", command, fmt::join(flags, " "));
  }
  return fmt::format(fmt::runtime(shell == "zsh" ? kZsh : kBash), fmt::join(names, " "), cases);
}

}  // namespace shardrun::launcher
