#include "worker/train/checkpoints/checkpoints.h"

#include <csignal>
#include <utility>

#include "runtime/checkpoint/model_export.h"
#include "runtime/onnx/file/graph_export.h"
#include "runtime/zero/checkpointing.h"
#include "worker/rank/rank.h"
#include "worker/train/checkpoints/best_checkpoint.h"
#include "worker/train/checkpoints/folder_model.h"
#include "worker/train/checkpoints/run_start.h"

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;
using checkpoint::Manifest;

checkpoint::FloatType float_type(config::Precision precision) {
  if (precision == config::Precision::kFp32) return checkpoint::FloatType::kF32;
  return precision == config::Precision::kBf16 ? checkpoint::FloatType::kBf16 : checkpoint::FloatType::kF16;
}

StateReader reader_of(const zero::Engine& engine) {
  return [&engine](const StateRange& range, std::span<float> out) { engine.read_state(range, out); };
}

checkpoint::Attachments attachments_of(const RunDescription& run) {
  checkpoint::Attachments attachments = run.companions;
  if (run.graph) attachments[onnx::kSkeletonFile] = run.graph->skeleton;
  return attachments;
}

}  // namespace

class Checkpoints::Impl {
 public:
  Impl(config::Job job, Rank& rank)
      : job_(std::move(job)),
        control_(rank.control),
        progress_(rank.progress),
        notify_(rank.notify),
        writer_(*rank.writer),
        group_(writer_.group()),
        folder_(job_.output_dir),
        settings_(control_.assignment().job, job_, rank.world_size()) {
    // A limit on file size then gives an error that names the file, as a full disk does.
    std::signal(SIGXFSZ, SIG_IGN);
    if (group_.rank() == 0) record_.emplace(job_);
    start_.emplace(job_, record_ ? &*record_ : nullptr, restarted(), group_, progress_, notify_);
    note_resume_point();
  }

  const std::optional<ResumePoint>& resume_point() const { return resume_point_; }

  bool describe(RunDescription run) {
    run_ = std::move(run);
    group_.on_rank_zero([&] { identity_.emplace(run_, settings_); });
    in_place_ = any(group_.rank() == 0 && trains_in_place(run_));
    const bool changed = start_->reconsider(identity_ ? &*identity_ : nullptr);
    note_resume_point();
    return changed;
  }

  bool load(zero::Engine& engine) {
    engine_ = &engine;
    const checkpoint::Reader* start = start_->checkpoint();
    group_.on_rank_zero([&] { claim_folder(); });
    if (start != nullptr) restore(*start);
    group_.on_rank_zero([&] {
      control_.flush();
      start_->clear_the_way();
      record_->begin(group_.token(), start_->continues_here());
    });
    if (!run_.job.best.metric.empty()) {
      best_.emplace(run_.job.best, run_.validation_fingerprint, folder_, group_);
      if (start != nullptr) best_->inherit(start->folder(), start->manifest(), notify_);
    }
    // Open shards would keep their space after they are pruned.
    start_.reset();
    writer_.open(engine, folder_,
                 {.attachments = attachments_of(run_),
                  .keep = job_.save.total_limit,
                  .needs_confirmation = true,
                  .drops_old_moments = job_.save.only_model,
                  .before_publish = [this] { record_->check_folder(); }});
    return resume_point_.has_value();
  }

  void save(std::int64_t step, const LoopValues& values, bool temporary) {
    if (step == saved_step_) return;
    writer_.save({.manifest = manifest_at(step, values, temporary),
                  .best = best_ ? best_->step_in_folder() : std::nullopt});
    saved_step_ = step;
  }

  std::int64_t set_aside_diverged() {
    writer_.wait();
    std::int64_t step = 0;
    group_.on_rank_zero([&] {
      confirm_folder();
      for (const checkpoint::Entry& entry : folder_.entries()) {
        if (!checkpoint::is_checkpoint(entry.path)) continue;
        if (checkpoint::read_manifest(entry.path).applied_steps < engine_->counters().applied_steps) {
          step = entry.step;
          return;
        }
        notify_(fmt::format("{} has the diverged weights, and is now {}", entry.path.string(),
                            folder_.set_aside(entry.path, "diverged").filename().string()));
      }
    });
    return group_.sum(step);
  }

  BestCheckpoint* best() { return best_ ? &*best_ : nullptr; }

  void load_best() {
    std::unique_ptr<const checkpoint::Reader> reader;
    try {
      reader = checkpoint::open_newest(best()->path(), group_, progress_, notify_);
    } catch (const InputError& error) {
      throw InputError("the best checkpoint cannot be loaded: {}, or remove load_best_model_at_end",
                       error.what());
    }
    engine_->load_state([&](const StateRange& range, std::span<float> out) { reader->read(range, out); },
                        /*with_moments=*/false, progress_);
  }

  void export_model(std::int64_t step) {
    group_.on_rank_zero([&] { confirm_folder(); });
    checkpoint::Ledger unused;
    checkpoint::export_model(folder_, model_export(), engine_->owned_state(), reader_of(*engine_), group_,
                             model_ ? model_->ledger() : unused, progress_, notify_);
    if (model_) model_->record(step);
  }

  bool exports_in_place() const { return in_place_; }

  void conclude(bool discard_last) {
    group_.on_rank_zero([&] {
      confirm_folder();
      record_->finish();
      if (discard_last && saved_step_)
        folder_.remove_if_temporary(
            {*saved_step_, folder_.checkpoint(*saved_step_), checkpoint::Owner::kShardrun});
    });
  }

 private:
  bool any(bool condition) { return group_.sum(condition ? 1 : 0) > 0; }
  bool restarted() const { return control_.assignment().training_began; }

  /// On rank 0, before it changes the folder. A coordinator that has lost its lock does not answer.
  void confirm_folder() const {
    control_.flush();
    record_->check_folder();
  }

  void note_resume_point() {
    resume_point_.reset();
    if (start_->checkpoint() == nullptr) return;
    const Manifest& manifest = start_->checkpoint()->manifest();
    resume_point_ = {.step = manifest.step,
                     .global_batch = manifest.global_batch,
                     .values = manifest.values,
                     .commits = commits_in(manifest.run)};
  }

  /// On rank 0. Throws InputError if the job may not have the folder.
  void claim_folder() {
    const checkpoint::Reader* start = start_->checkpoint();
    start_->check(run_, *identity_);
    if (start != nullptr) identity_->inherit(start->manifest());
    model_.emplace(run_, *identity_)
        .claim(model_export(), {.restarted = restarted(),
                                .requeued = record_->requeued(),
                                .starts_afresh = start == nullptr,
                                .saved_step = start_->saved_step(),
                                .sets_others_aside = start_->repeats_command() ||
                                                     (start_->continues_here() &&
                                                      (record_->requeued() || !record_->exists()))});
  }

  checkpoint::ModelExport model_export() const {
    checkpoint::ModelExport model{
        .parameters = run_.parameters, .type = float_type(job_.export_dtype), .attachments = run_.companions};
    if (run_.graph) onnx::export_as_graph(model, run_.graph->skeleton);
    return model;
  }

  void restore(const checkpoint::Reader& checkpoint) {
    const Manifest& manifest = checkpoint.manifest();
    zero::restore(*engine_, checkpoint, progress_);
    if (any(start_->continues_here())) saved_step_ = manifest.step;
    notify_(fmt::format("continuing from {}, after step {}", checkpoint.folder().string(), manifest.step));
  }

  Manifest manifest_at(std::int64_t step, const LoopValues& values, bool temporary) const {
    Manifest manifest = zero::manifest_of(*engine_);
    manifest.step = step;
    manifest.temporary = temporary;
    manifest.global_batch = run_.job.batch.global;
    if (identity_) manifest.run = identity_->facts();
    manifest.values = values;
    if (best_) best_->record(manifest);
    return manifest;
  }

  const config::Job job_;
  Control& control_;
  const Progress progress_;
  const Notify notify_;
  CheckpointWriter& writer_;
  checkpoint::Group& group_;
  const checkpoint::OutputFolder folder_;
  const TrainingSettings settings_;
  RunDescription run_;
  bool in_place_ = false;
  zero::Engine* engine_ = nullptr;

  // These three are on rank 0 alone.
  std::optional<RunRecord> record_;
  std::optional<RunIdentity> identity_;
  std::optional<FolderModel> model_;

  /// Until load().
  std::optional<RunStart> start_;
  std::optional<ResumePoint> resume_point_;
  std::optional<BestCheckpoint> best_;
  std::optional<std::int64_t> saved_step_;
};

Checkpoints::Checkpoints(const config::Job& job, Rank& rank) : impl_(std::make_unique<Impl>(job, rank)) {}

Checkpoints::~Checkpoints() = default;

const std::optional<ResumePoint>& Checkpoints::resume_point() const { return impl_->resume_point(); }
bool Checkpoints::describe(RunDescription run) { return impl_->describe(std::move(run)); }
bool Checkpoints::load(zero::Engine& engine) { return impl_->load(engine); }
void Checkpoints::save(std::int64_t step, const LoopValues& values, bool temporary) {
  impl_->save(step, values, temporary);
}
BestCheckpoint* Checkpoints::best() { return impl_->best(); }
std::int64_t Checkpoints::set_aside_diverged() { return impl_->set_aside_diverged(); }
void Checkpoints::load_best() { impl_->load_best(); }
void Checkpoints::export_model(std::int64_t step) { impl_->export_model(step); }
bool Checkpoints::exports_in_place() const { return impl_->exports_in_place(); }
void Checkpoints::conclude(bool discard_last) { impl_->conclude(discard_last); }

}  // namespace shardrun::worker
