#pragma once

#include <map>
#include <string>
#include <vector>

/// The command line of `shardrun run`: torchrun's flags, the deepspeed launcher's, Accelerate's, and a few
/// of our own.
namespace shardrun::launcher {

struct RunArguments {
  /// By their names with underscores, and with those that PET_ variables give. A switch's value is "1".
  std::map<std::string, std::string> flags;
  /// The same, for the flags that are keys of Accelerate's file too. A switch's value is "true".
  std::map<std::string, std::string> accelerate;
  /// The program and its own arguments.
  std::vector<std::string> program;
  /// It has a flag that only the deepspeed launcher has, and none of torchrun's for placing processes.
  bool is_deepspeed_line = false;
  /// It has a flag that only `accelerate launch` has. Then it is not DeepSpeed's line.
  bool is_accelerate_line = false;
  /// The flags that have no effect here.
  std::vector<std::string> ignored;

  bool has(const std::string& flag) const { return flags.contains(flag); }
  /// Empty if it was not given.
  std::string text(const std::string& flag) const { return has(flag) ? flags.at(flag) : ""; }
};

/// From the arguments after the command. Throws InputError.
RunArguments parse_run_arguments(const std::vector<std::string>& words,
                                 const std::map<std::string, std::string>& environment);

/// The flags that have an effect, by group, for a terminal of this width.
std::string run_flags_help(int width);

/// The same, as they are typed.
std::vector<std::string> run_flag_names();

}  // namespace shardrun::launcher
