#include "runtime/zero/state/displaced_masters.h"

#include <ranges>

#include <ATen/ops/where.h>

namespace shardrun::zero {

at::Tensor DisplacedMasters::apply(int parameter, std::int64_t begin, const at::Tensor& master,
                                   const Change& change) {
  at::Tensor result = master.clone();
  change.apply(begin, result);
  std::vector<Displaced>& earlier = displaced_[parameter];
  if (change.kind == Change::Kind::kRounded) result = recover(earlier, master, result);
  if (!master.to(compute_type_).to(at::kFloat).equal(master)) {
    if (earlier.size() == 2) earlier.pop_back();
    earlier.push_back({master.to(at::TensorOptions(at::kCPU), /*non_blocking=*/false, /*copy=*/true),
                       change.kind != Change::Kind::kComputed});
  }
  return result;
}

void DisplacedMasters::note_pass() {
  for (auto& [parameter, earlier] : displaced_) {
    if (!earlier.empty()) earlier.back().expected_back = true;
  }
}

at::Tensor DisplacedMasters::recover(const std::vector<Displaced>& earlier, const at::Tensor& master,
                                     const at::Tensor& written) const {
  // The likeliest source of the copy comes first.
  std::vector<at::Tensor> sources;
  const auto add = [&](bool expected_back) {
    for (const Displaced& displaced : earlier | std::views::reverse) {
      if (displaced.expected_back == expected_back) sources.push_back(displaced.values.to(master.device()));
    }
  };
  add(true);
  sources.push_back(master);
  add(false);

  const at::Tensor rounded = written.to(compute_type_);
  for (const at::Tensor& source : sources) {
    if (source.to(compute_type_).equal(rounded)) return source.clone();
  }
  // The program has changed a part of its copy.
  at::Tensor result = written;
  for (const at::Tensor& source : sources | std::views::reverse)
    result = at::where(source.to(compute_type_).eq(rounded), source, result);
  return at::where(master.to(compute_type_).eq(rounded), master, result);
}

}  // namespace shardrun::zero
