#pragma once

#include <filesystem>
#include <optional>

/// Where this node has the Python that shardrun starts for work of its own, such as a chat template.
namespace shardrun {

/// The Python of the environment whose PyTorch this installation uses, unless SHARDRUN_PYTHON names another.
/// Links stay as they are, since a virtual environment's Python is one. Throws InputError if there is none.
std::filesystem::path python_executable();

/// The folder of the package `shardrun` that came with this program or library.
std::optional<std::filesystem::path> python_package();

}  // namespace shardrun
