#include "library/process.h"

#include <cstdlib>
#include <thread>

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <unistd.h>

#include "library/automatic_saves.h"
#include "library/environment.h"
#include "library/torch_store.h"
#include "runtime/comm/c10d_store.h"
#include "runtime/comm/memory_store.h"
#include "runtime/config/job.h"
#include "runtime/zero/dispatch/engine_lock.h"
#include "runtime/zero/dispatch/interceptor.h"
#include "runtime/zero/dispatch/raw_pointers.h"
#include "runtime/zero/rounds/plain_mode.h"
#include "runtime/zero/rounds/user_collectives.h"
#include "shardrun/binding.h"
#include "worker/rank/stop_signals.h"

namespace shardrun {
namespace library {
namespace {

Process* joined = nullptr;
pid_t joined_process = 0;

c10::Device choose_device(std::optional<c10::Device> chosen, int local_rank) {
  const int gpus = at::globalContext().hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0;
  c10::Device device = chosen.value_or(gpus > 0 ? c10::kCUDA : c10::kCPU);
  if (device.is_cpu()) return c10::kCPU;
  if (!device.has_index()) device.set_index(static_cast<c10::DeviceIndex>(local_rank));
  if (!device.is_cuda() || device.index() >= gpus) {
    throw InputError("this rank's device is {}, but it sees {} NVIDIA GPUs; start one process for each GPU",
                     device.str(), gpus);
  }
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
  world.device = choose_device(options.device, world.local_rank);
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

double find_save_seconds() {
  const std::string text = variable(protocol::kSaveSecondsVariable);
  const double seconds = text.empty() ? config::SaveConfig().seconds : to_number<double>(text).value_or(-1);
  if (seconds >= 0) return seconds;
  throw InputError("{} is '{}', but it must be a number of seconds", protocol::kSaveSecondsVariable, text);
}

void serve_others(int status) {
  try {
    const c10::DeviceGuard guard(joined->device);
    const bool serves = joined->rounds->has_engines();
    if (serves) joined->rounds->barrier(zero::Barrier::kExit);
    // A program that was told to stop has not finished, whatever its exit code.
    const bool stops = joined->policy->wanted().stop && joined->saves.program_knows;
    // One that was interrupted may exit with 0 too, and only a coordinator would know of that.
    const bool interrupted = !joined->control.has_coordinator() || joined->policy->has_heard_of_stop();
    conclude_saves(/*succeeded=*/status == 0 && !interrupted);
    if (stops) worker::ignore_stop_signals(/*from_the_agent_too=*/true);
    if (stops && !joined->saves.stopped) joined->control.finish(worker::Outcome::kStopped, {});
    if (serves) joined->leave(std::nullopt);
  } catch (const std::exception&) {
    // The ranks that are still working get the same error, and can act on it.
    return;
  }
}

/// A rank that has finished may still hold shards that another needs. One that has failed leaves at once.
void serve_until_all_exit(int status, void* /*argument*/) {
  if ((status != 0 && status != kStoppedExitCode) || ::getpid() != joined_process) return;
  zero::EngineLock::keep_forever();
  if (!joined->policy->wanted().stop) worker::restore_stop_signals();
  if (joined->device.is_cpu()) return serve_others(status);
  // exit() has destroyed this thread's thread-local objects, and with them PyTorch's current streams.
  std::thread(serve_others, status).join();
}

/// Null unless this process is that rank of a job under `shardrun run`. A program may start ranks of its own,
/// which inherit the variables of one of the job's.
worker::Control* job_control(std::optional<int> rank, std::optional<int> size) {
  if (!rank || integer_variable(protocol::kRankVariable) != rank) return nullptr;
  worker::Control* control = worker::attach_to_job();
  return control != nullptr && control->assignment().world_size == size ? control : nullptr;
}

/// How often this rank has asked since the job last started. A script may run several programs in turn.
int count_in_job(worker::Control& control, std::string_view what) {
  return static_cast<int>(control.store().add(fmt::format("{}/{}", what, control.assignment().rank), 1));
}

/// Like the process, it is never destroyed.
worker::Control& open_control(const World& world, const c10::intrusive_ptr<c10d::Store>& store,
                              std::chrono::seconds timeout) {
  if (worker::Control* control = job_control(world.rank, world.size)) return *control;
  worker::Assignment assignment{.rank = world.rank,
                                .world_size = world.size,
                                .local_world_size = integer_variable("LOCAL_WORLD_SIZE").value_or(1)};
  if (assignment.local_world_size != world.size) assignment.address = own_address();
  if (world.size == 1) return *new worker::Control(assignment, std::make_unique<comm::MemoryStore>());
  return *new worker::Control(assignment,
                              store ? wrap_store(store, timeout) : open_master_store(world, timeout));
}

std::unique_ptr<Process> connect(const c10::intrusive_ptr<c10d::Store>& store, const JoinOptions& options) {
  const zero::PlainMode plain;
  const World world = find_world(options);
  auto process = std::make_unique<Process>(open_control(world, store, options.timeout));
  process->world = world;
  if (process->control.has_coordinator())
    process->engines_made = (count_in_job(process->control, "programs") - 1) << 20;
  process->saves.seconds = find_save_seconds();
  // Unless the program has a limit of its own, the coordinator's step_timeout speaks first, and names the
  // rank.
  const bool watched = process->control.has_coordinator() && options.timeout == JoinOptions().timeout;
  process->connect(world.device, find_transport(), watched ? std::chrono::days(7) : options.timeout);
  process->rounds = std::make_unique<zero::Rounds>(*process->collectives);
  return process;
}

}  // namespace

Process& process() {
  join();
  return *joined;
}

void free_shards(Shards& shards, bool keep_weights) {
  Process& all = process();
  all.writer->wait();
  if (keep_weights) {
    shards.engine->hand_over();
    all.rounds->barrier(zero::Barrier::kClose);
  }
  // A rank may exit next, and on a GPU its part of a gather may be no more than enqueued.
  all.collectives->drain();
  shards.engine.reset();
  all.training.erase(&shards);
  if (all.reporter == &shards) {
    all.reporter = nullptr;
    worker::restore_stop_signals();
    all.saves.reported_obstacle = "the program has closed its engine";
    if (all.leads()) all.control.report_obstacle(*all.saves.reported_obstacle);
  }
  std::erase_if(all.shards, [&](const auto& other) { return other.get() == &shards; });
}

}  // namespace library

const World& join(const JoinOptions& options) { return join({}, options); }

const World& join(const c10::intrusive_ptr<c10d::Store>& store, const JoinOptions& options) {
  using library::joined;
  if (joined == nullptr) {
    joined = library::connect(store, options).release();
    library::joined_process = ::getpid();
    zero::EngineLock::enable(joined->device);
    zero::route_collectives_through(*joined->rounds);
    ::on_exit(library::serve_until_all_exit, nullptr);
  }
  return joined->world;
}

c10::intrusive_ptr<c10d::Store> Binding::job_store() {
  worker::Control* control =
      library::job_control(library::integer_variable("RANK"), library::integer_variable("WORLD_SIZE"));
  if (control == nullptr) return {};
  const std::string prefix = fmt::format("torch/{}/", library::count_in_job(*control, "torch-stores"));
  return c10::make_intrusive<comm::C10dStore>(control->store(), prefix, /*keeps_deadlines=*/true);
}

void barrier() {
  const zero::EngineCall call;
  if (library::process().rounds->has_engines()) zero::intercept_this_thread();
  zero::publish_pointer_writes();
  library::process().rounds->barrier(zero::Barrier::kExplicit);
}

}  // namespace shardrun
