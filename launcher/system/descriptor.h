#pragma once

#include <array>
#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <unistd.h>

#include "runtime/base/error.h"

namespace shardrun::launcher {

[[noreturn]] inline void throw_system_error(std::string_view action, int error = errno) {
  throw Error("cannot {}: {}", action, std::generic_category().message(error));
}

/// Owns a file descriptor that has no path.
class Descriptor {
 public:
  explicit Descriptor(int descriptor = -1) : descriptor_(descriptor) {}
  Descriptor(Descriptor&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Descriptor() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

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
