#include "runtime/base/python.h"

#include <cstdlib>
#include <sstream>
#include <string>

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include "runtime/base/error.h"

namespace shardrun {
namespace {

namespace fs = std::filesystem;

/// The folder of the program or shared library that holds this code.
fs::path own_folder() {
  static const char kAnchor = 0;
  Dl_info symbol{};
  link_map* object = nullptr;
  ::dladdr1(&kAnchor, &symbol, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  // The loader has no name for the program itself.
  const bool is_library = object != nullptr && object->l_name[0] != '\0';
  std::error_code ignored;
  return (is_library ? fs::absolute(object->l_name, ignored).lexically_normal()
                     : fs::read_symlink("/proc/self/exe", ignored))
      .parent_path();
}

bool can_run(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0;
}

std::optional<fs::path> find_on_path(const std::string& name) {
  const char* list = std::getenv("PATH");
  std::istringstream folders(list != nullptr ? list : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (can_run(fs::path(folder) / name)) return fs::absolute(fs::path(folder) / name);
  }
  return std::nullopt;
}

}  // namespace

fs::path python_executable() {
  // The wheel's commands set this, since a wheel cannot know where it will be installed.
  if (const char* value = std::getenv("SHARDRUN_PYTHON"); value != nullptr && *value != '\0') {
    const std::string chosen = value;
    if (chosen.find('/') == std::string::npos) {
      if (const std::optional<fs::path> found = find_on_path(chosen)) return *found;
    } else if (can_run(chosen)) {
      return fs::absolute(chosen);
    }
    throw InputError("SHARDRUN_PYTHON is {}, which is not a program", chosen);
  }
  // The build's Python is named relative to the prefix if it lies there, as in a conda package.
  if (fs::path built = own_folder().parent_path() / SHARDRUN_BUILD_PYTHON; can_run(built)) return built;
  for (const char* name : {"python", "python3"}) {
    if (const std::optional<fs::path> found = find_on_path(name)) return *found;
  }
  throw InputError("found no Python; set SHARDRUN_PYTHON to the one that has PyTorch");
}

std::optional<fs::path> python_package() {
  const fs::path folder = own_folder();
  // Seen from `bin` or `lib`, these are its places in a build, in an installation and in the wheel. The last
  // is for an extension module inside it.
  for (const char* parent : {"python", SHARDRUN_PYTHON_INSTALL_DIR, "..", "."}) {
    fs::path package = (folder.parent_path() / parent / "shardrun").lexically_normal();
    std::error_code ignored;
    if (fs::is_regular_file(package / "startup/sitecustomize.py", ignored)) return package;
  }
  // The wheel keeps its extension modules in _shardrun/python/RELEASE.
  if (const fs::path root = folder.parent_path().parent_path(); root.filename() == "_shardrun") {
    return root.parent_path() / "shardrun";
  }
  return std::nullopt;
}

}  // namespace shardrun
