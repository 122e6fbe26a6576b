#include "kernels/cpu/kernels.h"

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

namespace shardrun::kernels::cpu {
namespace {

const Kernels& choose() {
  const std::vector<const Kernels*> candidates = runnable();
  const char* setting = std::getenv("SHARDRUN_CPU_ISA");
  const std::string wanted = setting == nullptr ? "" : setting;
  if (wanted.empty()) return *candidates.back();

  std::string names;
  for (const Kernels* candidate : candidates) {
    if (wanted == candidate->instruction_set) return *candidate;
    names.append(names.empty() ? "" : ", ").append(candidate->instruction_set);
  }
  throw std::invalid_argument("SHARDRUN_CPU_ISA is '" + wanted +
                              "', which this processor does not run; unset it or use one of: " + names);
}

}  // namespace

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> found{&kPortable};
#ifdef __x86_64__
  if (__builtin_cpu_supports("x86-64-v3")) found.push_back(&kAvx2);
  if (__builtin_cpu_supports("x86-64-v4")) {
    found.push_back(&kAvx512);
    if (__builtin_cpu_supports("avx512bf16")) found.push_back(&kAvx512Bf16);
  }
#endif
  return found;
}

const Kernels& kernels() {
  static const Kernels& chosen = choose();
  return chosen;
}

}  // namespace shardrun::kernels::cpu
