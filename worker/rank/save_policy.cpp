#include "worker/rank/save_policy.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "runtime/comm/collectives.h"
#include "worker/control/control.h"
#include "worker/rank/stop_signals.h"

namespace shardrun::worker {

const Wanted& SavePolicy::agree(double seconds) {
  const Requests requests = control_.requests();
  const int caught = caught_stop_signal();
  const std::chrono::duration<double> unsaved = std::chrono::steady_clock::now() - last_save_;
  std::array<std::int64_t, 4> heard{requests.stop || caught != 0, std::max(requests.signal, caught),
                                    requests.saves, seconds > 0 && unsaved.count() >= seconds};
  collectives_.all_reduce(std::span(heard), comm::Reduction::kMax);
  const auto [stop, signal, saves, overdue] = heard;
  const bool is_new = std::exchange(saves_heard_, saves) < saves || (stop != 0 && !wanted_.stop);
  wanted_ = {.requested = wanted_.requested || is_new,
             .overdue = overdue != 0,
             .stop = stop != 0,
             .signal = static_cast<int>(signal)};
  return wanted_;
}

bool SavePolicy::has_heard_of_stop() const {
  return wanted_.stop || control_.requests().stop || caught_stop_signal() != 0;
}

void SavePolicy::note_save() {
  wanted_.requested = wanted_.overdue = false;
  last_save_ = std::chrono::steady_clock::now();
}

}  // namespace shardrun::worker
