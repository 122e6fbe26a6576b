#include "library/process.h"

#include <cstdlib>
#include <thread>

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <unistd.h>

#include "library/environment.h"
#include "library/torch_store.h"
#include "runtime/comm/connect.h"
#include "runtime/comm/memory_store.h"
#include "runtime/memory/cpu_allocator.h"
#include "runtime/ops/self_check.h"
#include "runtime/zero/rounds/plain_mode.h"
#include "runtime/zero/rounds/user_collectives.h"

namespace shardrun {
namespace library {
namespace {

Process* joined = nullptr;
pid_t joined_process = 0;

c10::Device open_device(std::optional<c10::Device> chosen, int local_rank) {
  const int gpus = at::globalContext().hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0;
  c10::Device device = chosen.value_or(gpus > 0 ? c10::kCUDA : c10::kCPU);
  if (device.is_cpu()) {
    memory::install_cpu_allocator();
    return c10::kCPU;
  }
  if (!device.has_index()) device.set_index(static_cast<c10::DeviceIndex>(local_rank));
  if (!device.is_cuda() || device.index() >= gpus) {
    throw InputError("this rank's device is {}, but it sees {} NVIDIA GPUs; start one process for each GPU",
                     device.str(), gpus);
  }
  at::globalContext().lazyInitDevice(c10::kCUDA);
  c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device);
  ops::require_kernels(device);
  return device;
}

World find_world(const JoinOptions& options) {
  World world{.rank = options.rank.value_or(integer_variable("RANK").value_or(0)),
              .size = options.size.value_or(integer_variable("WORLD_SIZE").value_or(1))};
  if (world.rank < 0 || world.rank >= world.size) {
    throw InputError("rank {} does not exist in a world of {}; check RANK and WORLD_SIZE", world.rank,
                     world.size);
  }
  world.local_rank = integer_variable("LOCAL_RANK").value_or(world.rank);
  world.device = open_device(options.device, world.local_rank);
  return world;
}

config::Transport find_transport() {
  const std::string name = variable("SHARDRUN_COLLECTIVES");
  if (name.empty() || name == "auto") return config::Transport::kAuto;
  if (name == "nccl") return config::Transport::kNccl;
  if (name == "gloo") return config::Transport::kGloo;
  if (name == "shm") return config::Transport::kShm;
  throw InputError("SHARDRUN_COLLECTIVES is '{}'; use auto, nccl, gloo or shm", name);
}

void serve_others() {
  try {
    const c10::DeviceGuard guard(joined->world.device);
    joined->rounds->barrier(zero::Barrier::kExit);
    joined->collectives->drain();
    joined->collectives->close();
  } catch (const std::exception&) {
    // The ranks that are still working get the same error, and can act on it.
    return;
  }
}

/// A rank that has finished may still hold shards that another needs. One that has failed leaves at once.
void serve_until_all_exit(int status, void* /*argument*/) {
  if (status != 0 || ::getpid() != joined_process || !joined->rounds->has_engines()) return;
  if (joined->world.device.is_cpu()) return serve_others();
  // exit() has destroyed this thread's thread-local objects, and with them PyTorch's current streams.
  std::thread(serve_others).join();
}

std::unique_ptr<Process> connect(const c10::intrusive_ptr<c10d::Store>& store, const JoinOptions& options) {
  const zero::PlainMode plain;
  auto process = std::make_unique<Process>();
  const World& world = process->world = find_world(options);
  // A program may start ranks of its own, which inherit the variables of one of the coordinator's.
  if (integer_variable("SHARDRUN_RANK") == world.rank) process->control = worker::attach_to_job();
  if (process->control && process->control->assignment().world_size != world.size) process->control.reset();
  worker::Control* control = process->control.get();

  if (world.size == 1) {
    process->own_store = std::make_unique<comm::MemoryStore>();
  } else if (store) {
    process->own_store = wrap_store(store, options.timeout);
  } else if (control == nullptr) {
    process->own_store = open_master_store(world, options.timeout);
  }
  process->store = process->own_store ? process->own_store.get() : &control->store();

  const bool one_host = integer_variable("LOCAL_WORLD_SIZE").value_or(1) == world.size;
  comm::GroupOptions group{.rank = world.rank,
                           .world_size = world.size,
                           .device = world.device,
                           .transport = find_transport(),
                           .timeout = options.timeout};
  if (control != nullptr) {
    group.address = control->assignment().address;
    group.activity = &control->activity();
  } else if (!one_host) {
    group.address = own_address();
  }
  process->collectives = comm::connect(*process->store, group);
  process->rounds = std::make_unique<zero::Rounds>(*process->collectives);
  return process;
}

}  // namespace

Process& process() {
  join();
  return *joined;
}

Progress progress() {
  worker::Control* control = process().control.get();
  return control != nullptr ? Progress(std::bind_front(&worker::Control::progress, control))
                            : ignore_progress;
}

void free_shards(Shards& shards, bool keep_weights) {
  Process& all = process();
  if (keep_weights) {
    shards.engine->hand_over();
    all.rounds->barrier(zero::Barrier::kClose);
  }
  // A rank may exit next, and on a GPU its part of a gather may be no more than enqueued.
  all.collectives->drain();
  shards.engine.reset();
  if (all.reporter == &shards) all.reporter = nullptr;
  std::erase_if(all.shards, [&](const auto& other) { return other.get() == &shards; });
}

}  // namespace library

const World& join(const JoinOptions& options) { return join({}, options); }

const World& join(const c10::intrusive_ptr<c10d::Store>& store, const JoinOptions& options) {
  using library::joined;
  if (joined == nullptr) {
    joined = library::connect(store, options).release();
    library::joined_process = ::getpid();
    zero::route_collectives_through(*joined->rounds);
    ::on_exit(library::serve_until_all_exit, nullptr);
  }
  return joined->world;
}

void barrier() { library::process().rounds->barrier(zero::Barrier::kExplicit); }

}  // namespace shardrun
