#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <thread>

#include "launcher/system/descriptor.h"

namespace shardrun::launcher {

/// Reads a child's two streams on a thread of its own. A console that is behind holds the child up, and
/// nobody else. The start of a line waits a moment for its end, so that the ranks' lines do not mix.
class OutputPump {
 public:
  /// `stream` is STDOUT_FILENO or STDERR_FILENO. A call with empty `bytes` ends that stream.
  using Sink = std::function<void(int stream, std::string_view bytes)>;

  OutputPump(Descriptor out, Descriptor err, Sink sink);
  OutputPump(const OutputPump&) = delete;
  OutputPump& operator=(const OutputPump&) = delete;
  ~OutputPump() { finish(); }

  /// Makes the pump keep reading even while the console is behind, so that the child can end.
  void hurry() { hurried_ = true; }

  /// Passes on what has been written so far, without waiting for whoever else may hold the pipes, and stops.
  /// Returns the last 2 kB of both streams.
  std::string finish();

 private:
  void pump();
  /// Returns the number of bytes.
  std::size_t pass_on(int descriptor, int stream);
  void release(int stream, std::size_t count);

  struct Held {
    std::string bytes;
    std::chrono::steady_clock::time_point since;
  };

  const Descriptor out_;
  const Descriptor err_;
  const Sink sink_;
  Pipe stop_ = Pipe::open();
  std::atomic<bool> hurried_ = false;
  std::string tail_;
  /// Indexed by stream.
  std::array<Held, 3> held_;
  std::jthread thread_;
};

/// Puts a prefix before each line, and so holds back a line until it is whole. Without a prefix, text passes
/// as it comes.
class LinePrefixer {
 public:
  explicit LinePrefixer(std::string prefix) : prefix_(std::move(prefix)) {}

  /// Empty `bytes` end the text.
  std::string take(std::string_view bytes);

 private:
  std::string prefix_;
  std::string line_;
};

}  // namespace shardrun::launcher
