#include "launcher/output/console_queue.h"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <climits>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/system/descriptor.h"

namespace shardrun::launcher {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kQueueBytes = 16 << 20;
constexpr std::size_t kBehindBytes = 1 << 20;
/// A pipe with any room takes this much at once, and does not mix it with another process's text.
constexpr std::size_t kPieceBytes = PIPE_BUF;
/// A reader that takes nothing for this long has stopped.
constexpr auto kReaderPatience = 5s;
/// At the exit, a reader has stopped after this shorter time, and one that still reads gets kExitPatience.
constexpr auto kLastReaderPatience = 2s;
constexpr auto kExitPatience = 10s;

void await_reader(int descriptor) {
  pollfd room{.fd = descriptor, .events = POLLOUT};
  ::poll(&room, 1, -1);
}

/// Gives up if the reader has left.
void write_whole(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = ::write(descriptor, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(count);
    } else if (errno == EAGAIN || errno == EINTR) {
      await_reader(descriptor);
    } else {
      return;
    }
  }
}

/// Lets this process exit while a child waits for the reader. The child closes every other descriptor, so it
/// holds no other pipe or socket open.
void write_in_child(int descriptor, const std::string& text) {
  if (::fork() != 0) return;
  for (int other = 0; other < FD_SETSIZE; ++other) {
    if (other != descriptor) ::close(other);
  }
  sigset_t none;
  sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
  write_whole(descriptor, text);
  ::_exit(0);
}

class ConsoleQueue {
 public:
  using Clock = std::chrono::steady_clock;

  explicit ConsoleQueue(int descriptor) : descriptor_(descriptor) {}

  void add(std::string_view text) {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(has_writer_, true)) start_writer();
    if (bytes_ == 0) moved_at_ = Clock::now();
    bytes_ += text.size();
    while (!text.empty()) {
      std::string_view piece = text.substr(0, kPieceBytes);
      if (piece.size() < text.size()) piece = piece.substr(0, std::min(piece.rfind('\n'), kPieceBytes) + 1);
      if (pieces_.empty() || pieces_.back().size() + piece.size() > kPieceBytes) pieces_.emplace_back();
      pieces_.back() += piece;
      text.remove_prefix(piece.size());
    }
    if (bytes_ > kQueueBytes) drop_older_half();
    changed_.notify_all();
  }

  bool is_behind() {
    const std::lock_guard lock(mutex_);
    return bytes_ > kBehindBytes && Clock::now() - moved_at_ < kReaderPatience;
  }

  void finish(Clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    const auto limit = [&] { return std::min(deadline, moved_at_ + kLastReaderPatience); };
    while (bytes_ > 0 && Clock::now() < limit()) changed_.wait_until(lock, limit());
    // A write under way is about to end, unless a terminal has stopped in the middle of it.
    finished_ = true;
    changed_.wait_for(lock, 100ms, [this] { return writing_.empty(); });
    if (bytes_ == 0) return;
    std::string rest = writing_;
    while (!pieces_.empty()) rest += take();
    write_in_child(descriptor_, rest);
  }

 private:
  /// The thread takes no signals.
  void start_writer() {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread([this] { write_pieces(); }).detach();
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void write_pieces() {
    while (true) {
      await_reader(descriptor_);
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return !pieces_.empty() && !finished_; });
      writing_ = take();
      lock.unlock();
      write_whole(descriptor_, writing_);
      lock.lock();
      bytes_ -= std::exchange(writing_, {}).size();
      moved_at_ = Clock::now();
      changed_.notify_all();
    }
  }

  std::string take() {
    std::string piece;
    if (dropped_lines_ > 0) {
      piece = fmt::format("{}shardrun: {} lines were dropped here, as the console was not read in time\n",
                          in_line_ ? "\n" : "", std::exchange(dropped_lines_, 0));
      bytes_ += piece.size();
    } else {
      piece = std::move(pieces_.front());
      pieces_.pop_front();
    }
    in_line_ = !piece.ends_with('\n');
    return piece;
  }

  /// Dropping much at once leaves a slow reader few gaps.
  void drop_older_half() {
    for (; bytes_ > kQueueBytes / 2; pieces_.pop_front()) {
      bytes_ -= pieces_.front().size();
      dropped_lines_ += std::ranges::count(pieces_.front(), '\n');
    }
  }

  const int descriptor_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> pieces_;
  std::string writing_;
  /// The size of `pieces_` and `writing_` together.
  std::size_t bytes_ = 0;
  std::int64_t dropped_lines_ = 0;
  /// When the reader last took something, or last had nothing to take.
  Clock::time_point moved_at_;
  bool in_line_ = false;
  bool has_writer_ = false;
  bool finished_ = false;
};

/// Never destroyed, as their threads may be blocked until the process ends.
std::vector<ConsoleQueue*>& console_queues() {
  static auto* const queues = new std::vector<ConsoleQueue*>;
  return *queues;
}

std::FILE* stream_into(ConsoleQueue* queue) {
  const auto add = [](void* cookie, const char* text, std::size_t size) -> ssize_t {
    static_cast<ConsoleQueue*>(cookie)->add({text, size});
    return static_cast<ssize_t>(size);
  };
  std::FILE* stream = ::fopencookie(queue, "w", {.write = add});
  if (stream == nullptr) throw_system_error("open the console");
  std::setvbuf(stream, nullptr, _IONBF, 0);
  return stream;
}

}  // namespace

void queue_console() {
  if (!console_queues().empty()) return;
  std::fflush(stdout);
  struct stat out{};
  struct stat err{};
  if (::fstat(STDOUT_FILENO, &out) == 0 && !S_ISREG(out.st_mode))
    stdout = stream_into(console_queues().emplace_back(new ConsoleQueue(STDOUT_FILENO)));
  if (::fstat(STDERR_FILENO, &err) == 0 && !S_ISREG(err.st_mode)) {
    // Two streams with one reader share a queue, which keeps their order.
    const bool same = out.st_dev == err.st_dev && out.st_ino == err.st_ino;
    stderr = same ? stdout : stream_into(console_queues().emplace_back(new ConsoleQueue(STDERR_FILENO)));
  }
  std::atexit([] {
    const auto deadline = ConsoleQueue::Clock::now() + kExitPatience;
    for (ConsoleQueue* queue : console_queues()) queue->finish(deadline);
  });
}

bool console_is_behind() { return std::ranges::any_of(console_queues(), &ConsoleQueue::is_behind); }

}  // namespace shardrun::launcher
