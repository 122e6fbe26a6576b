#include "worker/train/training_rank.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <utility>

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include "proto/memory_table.h"
#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/base/seeds.h"
#include "runtime/memory/cpu_allocator.h"
#include "runtime/onnx/trainable_graph.h"
#include "runtime/ops/gpu.h"
#include "runtime/ops/matmul.h"
#include "runtime/optim/schedule.h"
#include "worker/rank/device.h"
#include "worker/train/memory_plan.h"
#include "worker/train/optimizer_groups.h"
#include "worker/train/tracker_settings.h"

namespace shardrun::worker {
namespace {

void make_deterministic() {
  // cuBLAS repeats its results only with a fixed workspace.
  ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

/// The whole process is the job's, so the job's keys also decide PyTorch's global settings.
void connect(TrainingRank& rank, const config::Job& job) {
  const Assignment& assignment = rank.control.assignment();
  memory::install_cpu_allocator();
  at::set_num_threads(assignment.threads);
  // verify allows only for the rounding that sharding adds.
  if (assignment.gpu && (job.full_determinism || assignment.command == Command::kVerify))
    make_deterministic();
  // A peer may be busy for hours with work that reports progress; the coordinator is the judge of that.
  const auto timeout =
      std::chrono::hours(24) + std::chrono::duration<double>(job.launch.step_timeout_seconds);
  rank.connect(
      assignment.gpu ? c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(*assignment.gpu)) : c10::kCPU,
      job.launch.collectives, std::chrono::ceil<std::chrono::seconds>(timeout));
  if (assignment.gpu) {
    ops::require_matmuls(rank.device, zero::compute_type(assignment.precision));
    at::globalContext().setAllowTF32CuBLAS(job.tf32);
    at::globalContext().setAllowTF32CuDNN(job.tf32);
  }
  if (job.tf32 && (rank.device.is_cpu() || ops::gpu_properties(rank.device).major < 8))
    rank.notify("tf32 has no effect: it needs a GPU of compute capability 8.0 or more");
}

std::unique_ptr<zero::Engine> make_engine(TrainingRank& rank, zero::EngineOptions options) {
  config::EngineConfig config = rank.job().engine;
  config.zero.stage = rank.control.assignment().zero_stage;
  config.precision = rank.control.assignment().precision;
  return std::make_unique<zero::Engine>(engine_parameters(rank.workload), config, *rank.collectives,
                                        rank.device, std::move(options));
}

/// Ranks read their files on their own, and a file or a hub's branch can change in between.
void check_same_inputs(TrainingRank& rank) {
  const Workload& workload = rank.workload;
  const auto rows = [](const auto& dataset) { return dataset ? dataset->fingerprint() : 0; };
  const std::uint64_t hash = derive_seed(
      rows(workload.data.train),
      workload.description.config_json +
          (workload.graph ? workload.graph->fingerprint() : workload.weights_folder.filename().string()),
      rows(workload.data.validation) + rows(workload.data.test));
  const auto mine = static_cast<std::int64_t>(hash >> 1);
  std::array bounds{mine, -mine};
  rank.collectives->all_reduce(std::span(bounds), comm::Reduction::kMax);
  if (bounds[0] != -bounds[1]) {
    throw InputError(
        "the ranks read different data or different versions of {}; did a file change during start-up?",
        workload.job.model.name_or_path);
  }
}

void check_memory(TrainingRank& rank) {
  const Assignment& assignment = rank.control.assignment();
  const MemoryPlan plan = plan_memory(rank.workload, assignment.world_size,
                                      capacity_here(assignment.local_world_size, device_memory(rank.device)));
  rank.memory_table = table(plan);
  if (!plan.guess.empty()) rank.memory_table += "\nAssumed: " + plan.guess;
  if (plainly_too_large(plan))
    throw InputError("the job cannot fit in memory\n{}\n{}", rank.memory_table, verdict(plan));
}

}  // namespace

std::vector<config::OptimizerConfig> TrainingRank::scheduled_groups() const {
  std::vector<config::OptimizerConfig> groups(
      2, optim::scheduled(job().engine.optimizer, job().schedule, engine->counters().applied_steps));
  groups[kExemptGroup].weight_decay = 0;
  return groups;
}

void start_up(TrainingRank& rank) {
  Control& control = rank.control;
  const Assignment& assignment = control.assignment();
  const Progress& progress = rank.progress;
  const Notify& notify = rank.notify;

  config::Facts facts{.world_size = assignment.world_size, .resumed_global_batch = assignment.global_batch};
  const config::Job early = config::resolve(assignment.job, facts);
  connect(rank, early);

  control.enter(Phase::kLoading, 0);
  if (assignment.command == Command::kTrain && !early.data.train_file.empty()) {
    rank.checkpoints = std::make_unique<Checkpoints>(early, rank);
  }

  const checkpoint::Manifest* point = nullptr;
  do {
    control.enter(Phase::kData, 0);
    if (rank.checkpoints) point = rank.checkpoints->resume_point();
    facts.resumed_global_batch = point ? point->global_batch : assignment.global_batch;
    rank.workload =
        load_workload(assignment.job, {.facts = facts,
                                       .device = rank.device,
                                       .progress = progress,
                                       .notify = notify,
                                       .team = {&control.store(), assignment.rank, assignment.local_rank,
                                                point ? commits_in(point->run) : Commits()}});
    control.enter(Phase::kLoading, 0);
  } while (rank.checkpoints && rank.checkpoints->describe(rank.workload));
  const Workload& workload = rank.workload;
  for (const std::string& note : workload.job.notes) {
    if (std::ranges::find(early.notes, note) == early.notes.end()) notify(note);
  }
  notify(workload.summary());

  StateReader weights;
  if (point != nullptr) {
    rank.resumed_step = point->step;
    rank.resumed_values = point->values;
  } else {
    weights = with_rounded_base(workload, workload.initial_weights(notify));
  }
  check_same_inputs(rank);
  check_memory(rank);
  rank.engine = make_engine(rank, {.progress = progress, .notify = notify});
  if (rank.checkpoints) rank.checkpoints->load(*rank.engine);
  if (weights) rank.engine->load_state(weights, /*with_moments=*/false, progress);
  if (workload.hosted) {
    workload.hosted_model()->probe(notify);
    rank.engine->end_forward();
  }
  memory::release_cached_memory();
  if (rank.checkpoints && rank.leads()) {
    write_file_atomically(protocol::memory_table_file(workload.job.output_dir), rank.memory_table + '\n');
  }
  if (rank.leads() && assignment.command == Command::kTrain && !workload.job.trackers.empty())
    write_tracker_settings(workload, rank.checkpoints ? run_id(rank.checkpoints->facts()) : "", notify);
}

}  // namespace shardrun::worker
