#include <cerrno>
#include <cstdio>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "runtime/base/error.h"
#include "worker/doctor/doctor.h"
#include "worker/train/commands.h"

/// LLVM's OpenMP runtime, which LibTorch may load, registers itself in /dev/shm to notice a second copy of
/// itself. Where that is full it dies of SIGBUS, and a worker that is killed would leave the entry behind.
/// So this takes the place of the C library's function, and gives it private memory for that one name.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's are reserved.
extern "C" int shm_open(const char* name, int flags, mode_t mode) {
  if (!std::string_view(name).starts_with("/__KMP_REGISTERED_LIB_"))
    return reinterpret_cast<decltype(&shm_open)>(::dlsym(RTLD_NEXT, "shm_open"))(name, flags, mode);
  if ((flags & O_CREAT) != 0) return ::memfd_create("openmp", MFD_CLOEXEC);
  errno = ENOENT;
  return -1;
}

namespace {

int run(const std::string& command, const std::vector<std::string>& arguments) {
  using namespace shardrun::worker;
  if (command == "job") job_command();
  if (command == "plan") return plan_command(arguments);
  if (command == "export") return export_command(arguments);
  if (command == "doctor") return doctor_command(arguments);
  throw shardrun::InputError("this program is started by the shardrun command; see `shardrun --help`");
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return argc < 2 ? run("", {}) : run(argv[1], {argv + 2, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return dynamic_cast<const shardrun::InputError*>(&error) != nullptr ? 2 : 1;
  }
}
