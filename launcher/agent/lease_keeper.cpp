#include "launcher/agent/lease_keeper.h"

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <mutex>

#include "launcher/system/descriptor.h"

namespace shardrun::launcher {
namespace {

constexpr double kOwnShare = 0.75;
constexpr double kBackstopShare = 0.9;

}  // namespace

LeaseKeeper::LeaseKeeper(Seconds length, Renew renew_once, std::function<void()> on_expiry)
    : length_(length), renew_(std::move(renew_once)), on_expiry_(std::move(on_expiry)) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  if (::timer_create(CLOCK_BOOTTIME, &event, &backstop_) != 0) throw_system_error("create the lease's timer");
  if (!renew(kOwnShare * length_)) {
    ::timer_delete(backstop_);
    throw Error("it gave this node no lease in time; is heartbeat_timeout, at {:g} s, too short?",
                length_.count());
  }
  thread_ = std::jthread([this](const std::stop_token& stop) { keep(stop); });
}

LeaseKeeper::~LeaseKeeper() {
  thread_.request_stop();
  thread_.join();
  ::timer_delete(backstop_);
}

bool LeaseKeeper::renew(Seconds patience) {
  // Unlike the steady clock, this one goes on while the host is suspended.
  timespec since_boot{};
  ::clock_gettime(CLOCK_BOOTTIME, &since_boot);
  const Clock::time_point sent_at = Clock::now();
  if (!renew_(patience)) return false;
  renewed_at_ = sent_at;
  const std::int64_t end =
      since_boot.tv_nsec + std::chrono::floor<std::chrono::nanoseconds>(kBackstopShare * length_).count();
  const itimerspec when{
      .it_value = {.tv_sec = since_boot.tv_sec + end / 1'000'000'000, .tv_nsec = end % 1'000'000'000}};
  ::timer_settime(backstop_, TIMER_ABSTIME, &when, nullptr);
  return true;
}

void LeaseKeeper::keep(const std::stop_token& stop) {
  const auto left = [this] { return kOwnShare * length_ - (Clock::now() - renewed_at_); };
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any stopped;
  while (true) {
    stopped.wait_for(lock, stop, std::min({Seconds(1), length_ / 16, Seconds(left())}), [] { return false; });
    if (stop.stop_requested()) return;
    if (left() <= Seconds(0)) break;
    renew(left());
  }
  on_expiry_();
}

}  // namespace shardrun::launcher
