#pragma once

#include <memory>
#include <source_location>

#include <c10/core/Stream.h>

namespace c10 {
struct Event;
}

namespace shardrun::comm {

/// The line that asks for a wait. The tests' simulated GPU drops each line's waits in turn.
using WaitSite = std::source_location;

/// The calling thread's stream on `device`, which may be the CPU.
c10::Stream current_stream(c10::Device device);

/// An event recorded after the work that a stream holds so far. Every wait for a GPU's stream goes through
/// one. Any thread may use it, whatever its current device.
class StreamEvent {
 public:
  /// Makes an event that has already passed. So has any event on a CPU.
  StreamEvent() = default;
  explicit StreamEvent(c10::Stream stream);

  void block(c10::Stream stream, WaitSite site = WaitSite::current()) const;
  void block_current_stream(WaitSite site = WaitSite::current()) const;
  void block_host(WaitSite site = WaitSite::current()) const;
  bool passed() const;

 private:
  std::shared_ptr<c10::Event> event_;
};

}  // namespace shardrun::comm
