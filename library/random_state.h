#pragma once

#include <string>

/// What differs between the ranks of a program, in a checkpoint: PyTorch's generators, and the program's
/// own SaveOptions::rank_state.
namespace shardrun::library {

/// Every rank calls it, after a barrier. Rank 0 gets the content of the checkpoint's file.
std::string gather_rank_states(const std::string& program_state);

/// Sets this rank's generators, and returns its program state. A rank that the saved job did not have keeps
/// its own generators and gets nothing, unless all the saved ranks were alike.
std::string restore_rank_state(const std::string& file);

}  // namespace shardrun::library
