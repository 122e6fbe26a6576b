// libFuzzer's entry point, for the target that SHARDRUN_FUZZ_TARGET names. scripts/fuzz builds and runs it.

#include <cstdint>
#include <cstdlib>

#include "runtime/base/error.h"
#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  static const char* const name = std::getenv("SHARDRUN_FUZZ_TARGET");
  static const shardrun::fuzz::Target& target = shardrun::fuzz::targets().at(name != nullptr ? name : "");
  try {
    target({reinterpret_cast<const char*>(bytes), size});
  } catch (const shardrun::InputError&) {
    return 0;
  }
  return 0;
}
