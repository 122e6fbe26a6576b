#include "runtime/zero/rounds/user_collectives.h"

#include <algorithm>
#include <string>

#include <fmt/format.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "runtime/comm/collectives.h"
#include "runtime/zero/rounds/rounds.h"

namespace shardrun::zero {
namespace {

Rounds* routed_rounds = nullptr;
thread_local bool thread_is_routed = false;

template <typename T>
c10::intrusive_ptr<T> find_object(std::span<const c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isCustomClass() && value.type() == c10::getCustomClassType<c10::intrusive_ptr<T>>()) {
      return value.toCustomClass<T>();
    }
  }
  return {};
}

UserCollective describe(const c10d::ProcessGroup& group, const c10::FunctionSchema& schema,
                        std::span<const c10::IValue> arguments) {
  const std::hash<std::string> hash;
  const std::string& name = schema.name();
  if (name != "c10d::send" && !name.starts_with("c10d::recv_")) {
    return {.group_id = hash(group.getGroupName()), .group_size = group.getSize()};
  }
  // After the tensors and the group comes the peer, unless any will do.
  const std::int64_t own = group.getRank();
  const std::int64_t peer = name == "c10d::recv_any_source_" ? own : arguments[2].toInt();
  return {.group_id =
              hash(fmt::format("{} {} {}", group.getGroupName(), std::min(own, peer), std::max(own, peer))),
          .group_size = 2,
          .point_to_point = true};
}

}  // namespace

void route_collectives_through(Rounds& rounds) {
  routed_rounds = &rounds;
  route_this_thread();
}

void route_this_thread() { thread_is_routed = true; }

bool collectives_are_routed() {
  return (thread_is_routed || torch::autograd::get_current_graph_task_id() >= 0) &&
         routed_rounds != nullptr && routed_rounds->collectives().world_size() > 1;
}

void wait_for_group(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) {
  if (!collectives_are_routed() || !routed_rounds->has_engines()) return;
  const auto group = find_object<c10d::ProcessGroup>(arguments);
  if (!group || group->getSize() == 1) return;
  routed_rounds->wait_for_group(describe(*group, schema, arguments));
  // Two NCCL communicators can deadlock if the GPUs start their kernels in different orders.
  routed_rounds->collectives().latest().block_current_stream();
}

void finish_collective(std::span<const c10::IValue> results) {
  if (const auto work = find_object<c10d::Work>(results)) work->wait();
}

}  // namespace shardrun::zero
