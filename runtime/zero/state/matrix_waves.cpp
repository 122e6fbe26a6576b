#include "runtime/zero/state/matrix_waves.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

namespace shardrun::zero {
namespace {

struct Task {
  Matrix matrix;
  /// In proportion to the multiplications of one iteration.
  double work = 0;
  /// The shares that hold any of it, each with its number of elements.
  std::vector<std::pair<int, std::int64_t>> holders;
  /// How many earlier matrices of this shape start in the same share.
  int turn = 0;
};

/// The longest first, which balances best. Equal ones come from each share in turn, since a share may hold
/// many whole experts and could not send them all at once.
std::vector<Task> ordered_tasks(const std::vector<Matrix>& matrices, const Layout& layout, int shares) {
  std::vector<Task> tasks;
  std::map<std::tuple<std::int64_t, std::int64_t, int>, int> turns;
  for (const Matrix& matrix : matrices) {
    const auto least = static_cast<double>(std::min(matrix.rows, matrix.columns));
    Task task{matrix, least * (2 * static_cast<double>(matrix.numel()) + least * least)};
    for (int share = 0; share < shares; ++share) {
      const std::int64_t numel = matrix.piece(layout, {share, shares}).numel;
      if (numel > 0) task.holders.emplace_back(share, numel);
    }
    task.turn = turns[{matrix.rows, matrix.columns, task.holders.front().first}]++;
    tasks.push_back(std::move(task));
  }
  std::ranges::stable_sort(
      tasks, {}, [](const Task& task) { return std::tuple(-task.work, task.matrix.rows, task.turn); });
  return tasks;
}

/// What each rank has so far in one wave.
struct WaveLoads {
  explicit WaveLoads(int ranks) : work(ranks), owned(ranks), held(ranks) {}

  /// Among equals, the one that holds the matrix's start saves a message.
  int idlest(const Task& task) const {
    const int holder = task.holders.front().first;
    const auto least = std::ranges::min_element(work);
    return work[holder] == *least ? holder : static_cast<int>(least - work.begin());
  }

  std::vector<double> work;
  std::vector<std::int64_t> owned;
  std::vector<std::int64_t> held;
  /// By holder and owner.
  std::map<std::pair<int, int>, std::int64_t> messages;
};

}  // namespace

Piece Matrix::piece(const Layout& layout, Share share) const {
  const Piece whole = layout.piece(parameter, share);
  const std::int64_t first = std::max(begin, whole.begin);
  const std::int64_t end = std::min(begin + numel(), whole.begin + whole.numel);
  if (end <= first) return {.parameter = parameter};
  return {parameter, first, end - first, whole.position + first - whole.begin};
}

std::vector<Wave> plan_waves(const std::vector<Matrix>& matrices, const Layout& layout, int ranks, int shares,
                             std::int64_t budget) {
  std::vector<Wave> waves;
  WaveLoads loads(ranks);
  for (const Task& task : ordered_tasks(matrices, layout, shares)) {
    const auto holds_too_much = [&](const auto& holder) {
      return shares > 1 && loads.held[holder.first] + holder.second > 2 * budget;
    };
    if (waves.empty() || loads.owned[loads.idlest(task)] + task.matrix.numel() > budget ||
        std::ranges::any_of(task.holders, holds_too_much)) {
      waves.emplace_back().owned.resize(ranks);
      loads = WaveLoads(ranks);
    }
    Wave& wave = waves.back();
    const int owner = loads.idlest(task);
    wave.owned[owner].push_back(task.matrix);
    loads.work[owner] += task.work;
    loads.owned[owner] += task.matrix.numel();
    for (const auto& [holder, numel] : task.holders) {
      loads.held[holder] += numel;
      wave.longest = std::max(wave.longest, loads.messages[{holder, owner}] += numel);
    }
  }
  return waves;
}

}  // namespace shardrun::zero
