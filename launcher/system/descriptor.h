#pragma once

#include <array>
#include <cerrno>
#include <string_view>
#include <system_error>

#include <fcntl.h>
#include <unistd.h>

#include "runtime/base/descriptor.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {

[[noreturn]] inline void throw_system_error(std::string_view action, int error = errno) {
  throw Error("cannot {}: {}", action, std::generic_category().message(error));
}

struct Pipe {
  Descriptor read_end;
  Descriptor write_end;

  static Pipe open() {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw_system_error("create a pipe");
    return {Descriptor(ends[0]), Descriptor(ends[1])};
  }
};

}  // namespace shardrun::launcher
