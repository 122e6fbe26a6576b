#include "runtime/base/program.h"

#include <utility>

namespace shardrun {
namespace {

std::filesystem::path replaced_program;

}  // namespace

std::filesystem::path program_path() {
  return replaced_program.empty() ? std::filesystem::read_symlink("/proc/self/exe") : replaced_program;
}

void set_program_path(std::filesystem::path program) { replaced_program = std::move(program); }

}  // namespace shardrun
