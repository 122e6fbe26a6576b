#include "worker/train/checkpoints/checkpoints.h"

#include <csignal>
#include <utility>

#include "runtime/checkpoint/export_plan.h"
#include "runtime/onnx/file/graph_export.h"
#include "runtime/onnx/trainable_graph.h"
#include "runtime/zero/checkpointing.h"
#include "worker/train/checkpoints/adapter_export.h"
#include "worker/train/checkpoints/buffers.h"
#include "worker/train/checkpoints/finished_adapter.h"

namespace shardrun::worker {
namespace {

checkpoint::FloatType float_type(config::Precision precision) {
  if (precision == config::Precision::kFp32) return checkpoint::FloatType::kF32;
  return precision == config::Precision::kBf16 ? checkpoint::FloatType::kBf16 : checkpoint::FloatType::kF16;
}

}  // namespace

Checkpoints::Checkpoints(config::Job job, Rank& rank)
    : job_(std::move(job)),
      rank_(rank),
      group_(rank.writer->group()),
      folder_(job_.output_dir),
      settings_(rank.control.assignment().job, job_, rank.world_size()) {
  // A limit on file size then gives an error that names the file, as a full disk does.
  std::signal(SIGXFSZ, SIG_IGN);
  if (rank.leads()) record_.emplace(job_);
  start_.emplace(job_, record_ ? &*record_ : nullptr, rank);
}

bool Checkpoints::describe(const Workload& run) {
  run_ = &run;
  if (run.graph) skeleton_ = run.graph->skeleton();
  if (rank_.leads()) attachments_ = attachments_of(run, rank_.notify);
  if (run.adapter) base_.emplace(run, rank_);
  group_.on_rank_zero([&] {
    if (run.adapter) add_adapter_attachments(run, attachments_);
    identity_.emplace(run, settings_, attachments_.at(checkpoint::kConfigFile),
                      base_ ? base_->checksum() : "");
  });
  in_place_ = group_.any(rank_.leads() && trains_in_place(run));
  return start_->reconsider(identity_ ? &*identity_ : nullptr);
}

void Checkpoints::claim_folder() {
  start_->check(*run_, *identity_);
  if (resume_point() != nullptr) identity_->inherit(*resume_point());
  model_.emplace(*run_, *identity_).claim(model_export(), *start_);
}

void Checkpoints::load(zero::Engine& engine) {
  engine_ = &engine;
  group_.on_rank_zero([&] { claim_folder(); });
  const checkpoint::Reader* start = start_->checkpoint();
  if (start != nullptr) {
    const std::int64_t step = start->manifest().step;
    zero::restore(engine, *start, rank_.progress, base_ ? base_->reader() : StateReader());
    restore_buffers(*run_, *start);
    if (group_.any(start_->continues_here())) saved_step_ = step;
    rank_.notify(fmt::format("continuing from {}, after step {}", start->folder().string(), step));
  }
  group_.on_rank_zero([&] {
    rank_.control.flush();
    start_->prepare_folder();
    record_->begin(group_.token(), start_->continues_here());
  });
  if (!run_->job.best.metric.empty()) {
    best_.emplace(run_->job.best, run_->data.validation->fingerprint(), folder_, group_);
    if (start != nullptr) best_->inherit(start->folder(), start->manifest(), rank_.notify);
  }
  // Open shards would keep their space after they are pruned.
  start_.reset();
  checkpoint::SaverOptions options{.attachments = attachments_,
                                   .keep = job_.save.total_limit,
                                   .needs_confirmation = true,
                                   .drops_old_moments = job_.save.only_model,
                                   .before_publish = [this] { record_->check_folder(); }};
  if (run_->graph) options.attachments[onnx::kSkeletonFile] = skeleton_;
  if (!run_->buffers().empty()) options.attachments[checkpoint::kPlanFile] = plan_with_buffers(*run_);
  if (base_ && rank_.leads())
    options.attachments[checkpoint::kPlanFile] = adapter_export_plan(*run_, base_->checksums());
  rank_.writer->open(engine, folder_, std::move(options));
}

void Checkpoints::save(std::int64_t step, const LoopValues& values, bool temporary) {
  if (step == saved_step_) return;
  checkpoint::Manifest manifest = zero::manifest_of(*engine_);
  manifest.step = step;
  manifest.temporary = temporary;
  manifest.global_batch = run_->job.batch.global;
  if (identity_) manifest.run = identity_->facts();
  manifest.values = values;
  if (base_) base_->leave_out(manifest);
  if (best_) best_->record(manifest);
  Save whole{.manifest = std::move(manifest), .best = best_ ? best_->step_in_folder() : std::nullopt};
  save_buffers(*run_, rank_.leads(), whole);
  rank_.writer->save(std::move(whole));
  saved_step_ = step;
}

void Checkpoints::confirm_folder() const {
  rank_.control.flush();
  record_->check_folder();
}

std::int64_t Checkpoints::set_aside_diverged() {
  rank_.writer->wait();
  std::int64_t step = 0;
  group_.on_rank_zero([&] {
    confirm_folder();
    for (const checkpoint::Entry& entry : folder_.entries()) {
      if (!checkpoint::is_checkpoint(entry.path)) continue;
      if (checkpoint::read_manifest(entry.path).applied_steps < engine_->counters().applied_steps) {
        step = entry.step;
        return;
      }
      rank_.notify(fmt::format("{} has the diverged weights, and is now {}", entry.path.string(),
                               folder_.set_aside(entry.path, "diverged").filename().string()));
    }
  });
  return group_.sum(step);
}

void Checkpoints::load_best() {
  std::unique_ptr<const checkpoint::Reader> reader;
  try {
    reader = checkpoint::open_newest(best_->path(), group_, rank_.progress, rank_.notify);
  } catch (const InputError& error) {
    throw InputError("the best checkpoint cannot be loaded: {}, or remove load_best_model_at_end",
                     error.what());
  }
  if (base_) {
    base_->load_adapter(*engine_, *reader, rank_.progress);
  } else {
    engine_->load_state(std::bind_front(&checkpoint::Reader::read, reader.get()), /*with_moments=*/false,
                        rank_.progress);
  }
  restore_buffers(*run_, *reader);
}

checkpoint::ModelExport Checkpoints::model_export() const {
  checkpoint::ModelExport model{
      .parameters = run_->shapes(), .type = float_type(job_.export_dtype), .attachments = attachments_};
  for (const auto& [name, buffer] : run_->buffers()) model.in_fp32.insert(name);
  if (run_->graph) onnx::export_as_graph(model, skeleton_);
  if (run_->adapter) export_only_adapter(*run_, model);
  return model;
}

void Checkpoints::export_model(std::int64_t step) {
  group_.on_rank_zero([&] { confirm_folder(); });
  checkpoint::FileClaims unused;
  std::vector<StateRange> owned = engine_->owned_state();
  StateReader read = std::bind_front(&zero::Engine::read_state, engine_);
  if (rank_.leads()) export_buffers(*run_, owned, read);
  if (base_) {
    MergeInputs inputs{.attachments = attachments_, .other_tensors = tensors_outside_adapter(*run_)};
    if (rank_.leads()) {
      inputs.run_id = run_id(identity_->facts());
      inputs.attachments[checkpoint::kPlanFile] = adapter_export_plan(*run_, base_->checksums());
    }
    save_merge_inputs(folder_.path(), inputs, owned, read, group_, rank_.progress);
    export_only_adapter(*run_, owned, read);
  }
  checkpoint::export_model(folder_, model_export(), owned, read, group_, model_ ? model_->claims() : unused,
                           rank_.progress, rank_.notify);
  if (model_) model_->record(step);
}

void Checkpoints::conclude(bool discard_last) {
  group_.on_rank_zero([&] {
    confirm_folder();
    record_->finish();
    if (discard_last && saved_step_)
      folder_.remove_if_temporary(
          {*saved_step_, folder_.checkpoint(*saved_step_), checkpoint::Owner::kShardrun});
  });
}

}  // namespace shardrun::worker
