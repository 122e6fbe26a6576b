#pragma once

#include <filesystem>

namespace shardrun {

/// This process's executable, unless set_program_path() has named another.
std::filesystem::path program_path();

/// For a Python process that has taken a worker's place. Call it before any other thread starts.
void set_program_path(std::filesystem::path program);

}  // namespace shardrun
