#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

namespace shardrun::profile {

/// What a step's time is spent on.
enum class Part : std::uint8_t {
  kCompute,
  /// Starting gathers of weights, and waiting for them.
  kGathers,
  kReduction,
  kOptimizer,
  kData,
  /// Host-side exchanges, where a rank waits for slower ones.
  kPeers,
  kOther,
};

namespace detail {

/// Not inline, since a worker in Python and libshardrun.so would then each have their own.
extern std::atomic<bool> recording;

void open(std::string_view name);
void open(Part part, std::string_view name);
void close();

}  // namespace detail

/// Times a scope on the calling thread's track, while a profile is being recorded; otherwise it costs a
/// branch. The time of spans inside it is theirs, not its own. Names must come from a small set.
class Span {
 public:
  Span(Part part, std::string_view name) {
    if (open_) [[unlikely]] {
      detail::open(part, name);
    }
  }
  /// Such a span counts towards the same Part as the span around it.
  explicit Span(std::string_view name) {
    if (open_) [[unlikely]] {
      detail::open(name);
    }
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (open_) [[unlikely]] {
      detail::close();
    }
  }

 private:
  bool open_ = detail::recording.load(std::memory_order_relaxed);
};

/// Gives the calling thread's track its title. The text must outlive the thread.
void name_thread(const char* name);

}  // namespace shardrun::profile
