// Stands in for libcuda.so.1. FAKE_DRIVER is "hang", "crash", a number of GPUs, or minus an error code.

#include <cstdlib>
#include <string_view>

#include <unistd.h>

extern "C" int cuInit(unsigned /*flags*/) {
  const char* behaviour = std::getenv("FAKE_DRIVER");
  while (std::string_view(behaviour) == "hang") ::pause();
  if (std::string_view(behaviour) == "crash") std::_Exit(1);
  const auto number = static_cast<int>(std::strtol(behaviour, nullptr, 10));
  return number < 0 ? -number : 0;
}

extern "C" int cuDeviceGetCount(int* count) {
  *count = static_cast<int>(std::strtol(std::getenv("FAKE_DRIVER"), nullptr, 10));
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming): the driver's name.
extern "C" int cuDeviceGetUuid_v2(unsigned char* uuid, int device) {
  uuid[0] = 0xa0 + device;
  return 0;
}
