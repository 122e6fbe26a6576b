#include "library/checkpoints.h"

#include <algorithm>
#include <map>
#include <set>

#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include "library/buffer_terms.h"
#include "library/random_state.h"
#include "runtime/checkpoint/start.h"
#include "runtime/zero/checkpointing.h"
#include "runtime/zero/rounds/plain_mode.h"
#include "shardrun/binding.h"

namespace shardrun::library {
namespace {

namespace fs = std::filesystem;
using checkpoint::Manifest;
using checkpoint::TensorRecord;

void check_names(const Attachments& attachments) {
  for (const auto& [name, content] : attachments) {
    if (name.empty() || name.starts_with('.') || name.find('/') != std::string::npos ||
        name == checkpoint::kManifestFile || name == checkpoint::kRankStatesFile ||
        checkpoint::is_shard_name(name)) {
      throw InputError("'{}' cannot be the name of a checkpoint's attachment", name);
    }
  }
}

ParameterShape shape_of(const NamedTensor& named) {
  ParameterShape shape{named.name, named.tensor.sizes().vec()};
  if (named.tensor.is_complex()) shape.shape.push_back(2);
  return shape;
}

void add_buffers(const std::vector<NamedTensor>& buffers, worker::Save& save) {
  for (const NamedTensor& buffer : buffers) {
    TensorRecord& record = save.manifest.tensors.emplace_back(TensorRecord{.parameter = shape_of(buffer)});
    for (std::vector<float>& term : split_into_terms(buffer.name, buffer.tensor))
      save.arrays[{buffer.name, record.slots.emplace_back(term_name(record.slots.size()))}] = std::move(term);
  }
}

/// A load would otherwise take a later step of a history that this run has left.
void set_aside_later(const checkpoint::OutputFolder& output, std::int64_t step) {
  for (const checkpoint::Entry& entry : output.entries()) {
    if (entry.step <= step || entry.owner != checkpoint::Owner::kShardrun) continue;
    process().notify(fmt::format("{} is later than the step just saved, and is now {}", entry.path.string(),
                                 output.set_aside(entry.path, "superseded").string()));
  }
}

/// Which of a checkpoint's tensors each of the model's is; null for none.
struct Match {
  std::vector<const TensorRecord*> parameters;
  std::vector<const TensorRecord*> buffers;
};

bool has_slot(const TensorRecord& record, const std::string& slot) {
  return std::ranges::find(record.slots, slot) != record.slots.end();
}

void check_optimizer(const zero::Engine& engine, int parameter, const TensorRecord& record,
                     bool other_optimizers) {
  const zero::Parameter& own = engine.parameters()[parameter];
  const std::vector<std::string>& moments = engine.moment_names(parameter);
  if (record.updates == 0 || own.group == zero::Parameter::kFrozen || moments.empty()) return;
  std::vector<std::string> slots{kMasterSlot};
  slots.insert(slots.end(), moments.begin(), moments.end());
  const bool has_all = std::ranges::all_of(slots, std::bind_front(has_slot, record));
  if (has_all && (other_optimizers || record.slots.size() == slots.size())) return;
  throw InputError("it has [{}] for {}, and this optimizer needs [{}]; load it without the optimizer's state",
                   fmt::join(record.slots, ", "), record.parameter.name, fmt::join(slots, ", "));
}

/// Older checkpoints name the wrappers that torch.compile puts round modules.
std::string plain_name(std::string name) {
  constexpr std::string_view kWrapper = "_orig_mod.";
  for (std::size_t at = name.find(kWrapper); at != std::string::npos; at = name.find(kWrapper, at)) {
    name.erase(at, kWrapper.size());
  }
  return name;
}

/// Whether its values can only be those that the model came with.
bool never_trained(const zero::Engine& engine, int parameter, const TensorRecord& record) {
  const zero::Parameter& own = engine.parameters()[parameter];
  return record.updates == 0 &&
         (engine.frozen(parameter) || (own.tensor.is_complex() && !own.tensor.requires_grad()));
}

void leave_out_frozen(const zero::Engine& engine, Manifest& manifest) {
  std::vector<TensorRecord> all = std::exchange(manifest.tensors, {});
  for (int i = 0; i < std::ssize(all); ++i) {
    if (!never_trained(engine, i, all[i])) manifest.tensors.push_back(std::move(all[i]));
  }
  if (manifest.tensors.size() < all.size()) manifest.values[kWithoutFrozen] = 1;
}

Match match(const Adopted& model, const std::vector<NamedTensor>& buffers, const Manifest& manifest,
            const LoadOptions& options) {
  std::map<std::string, const TensorRecord*> unclaimed;
  for (const TensorRecord& record : manifest.tensors) unclaimed[plain_name(record.parameter.name)] = &record;
  const auto claim = [&](const ParameterShape& own) -> const TensorRecord* {
    const auto node = unclaimed.extract(plain_name(own.name));
    if (node.empty()) return nullptr;
    if (node.mapped()->parameter.shape == own.shape) return node.mapped();
    throw InputError("its {} has the shape [{}], and the model's [{}]", own.name,
                     fmt::join(node.mapped()->parameter.shape, ", "), fmt::join(own.shape, ", "));
  };

  const zero::Engine& engine = *model.shards->engine;
  Match found{.parameters = std::vector<const TensorRecord*>(engine.parameters().size())};
  for (const auto& [name, index] : model.names) {
    const TensorRecord* record = claim({name, engine.parameters()[index].shape()});
    if (record == nullptr || found.parameters[index] != nullptr) continue;
    found.parameters[index] = record;
    if (options.training_state && options.optimizer_state)
      check_optimizer(engine, index, *record, options.other_optimizers);
  }
  for (const NamedTensor& buffer : buffers) found.buffers.push_back(claim(shape_of(buffer)));
  if (!options.strict) return found;

  for (int i = 0; i < std::ssize(found.parameters); ++i) {
    if (found.parameters[i] == nullptr &&
        !(manifest.values.contains(kWithoutFrozen) && never_trained(engine, i, {})))
      throw InputError("it lacks the parameter {}", engine.parameters()[i].name);
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (found.buffers[i] == nullptr) throw InputError("it lacks the buffer {}", buffers[i].name);
  }
  if (!unclaimed.empty()) throw InputError("it has {}, which the model lacks", unclaimed.begin()->first);
  return found;
}

/// A frozen parameter gets its moments too, for when it is unfrozen again.
std::vector<std::string> slots_to_load(const Shards& shards, int parameter, const TensorRecord* record,
                                       const LoadOptions& options) {
  const zero::Engine& engine = *shards.engine;
  std::vector<std::string> slots;
  if (record != nullptr) slots.emplace_back(kMasterSlot);
  if (!options.training_state || !options.optimizer_state || !shards.trains) return slots;
  std::set<std::string> wanted;
  for (const std::string& slot : engine.slots(parameter)) wanted.insert(slot);
  const std::vector<std::string>& moments = engine.moment_names(parameter);
  for (const std::string& slot : record != nullptr ? record->slots : std::vector<std::string>()) {
    const bool is_moment = record->updates > 0 && std::ranges::find(moments, slot) != moments.end();
    if (is_moment || options.other_optimizers) wanted.insert(slot);
  }
  wanted.erase(kMasterSlot);
  slots.insert(slots.end(), wanted.begin(), wanted.end());
  return slots;
}

void load_counters(Shards& shards, const Manifest& manifest, const LoadOptions& options) {
  zero::Engine& engine = *shards.engine;
  const zero::Counters before = engine.counters();
  zero::restore_counters(engine, manifest);
  if (!options.optimizer_state) {
    zero::Counters counters = engine.counters();
    counters.updates = before.updates;
    counters.loss_scaler = before.loss_scaler;
    engine.restore(counters);
  }
  const auto saved = manifest.values.find(kScheduleStart);
  if (options.schedule) {
    shards.schedule_start = saved != manifest.values.end() ? static_cast<std::int64_t>(saved->second) : 0;
  } else {
    shards.schedule_start += manifest.applied_steps - before.applied_steps;
  }
}

void load_parameters(Shards& shards, const Manifest& manifest, const StateReader& read_saved,
                     const Match& found, const LoadOptions& options) {
  zero::Engine& engine = *shards.engine;
  std::map<std::string, const TensorRecord*> records;
  std::vector<std::vector<std::string>> slots;
  Manifest renamed = manifest;
  renamed.tensors.clear();
  for (int i = 0; i < std::ssize(found.parameters); ++i) {
    const TensorRecord* record = found.parameters[i];
    records[engine.parameters()[i].name] = record;
    slots.push_back(slots_to_load(shards, i, record, options));
    if (record != nullptr) renamed.tensors.emplace_back(*record).parameter.name = engine.parameters()[i].name;
  }
  const StateReader read = [&](const StateRange& range, std::span<float> out) {
    const TensorRecord* record = records.at(range.parameter);
    if (record != nullptr && has_slot(*record, range.slot)) {
      read_saved({record->parameter.name, range.slot, range.begin, range.numel}, out);
    } else {
      std::ranges::fill(out, 0.0F);
    }
  };
  engine.load_slots(read, slots, process().progress);
  if (options.training_state) load_counters(shards, renamed, options);
}

void load_buffer(const checkpoint::Reader& reader, const TensorRecord& record, const at::Tensor& buffer) {
  Terms terms;
  while (has_slot(record, term_name(terms.size()))) {
    const StateRange range{record.parameter.name, term_name(terms.size()), 0, record.parameter.numel()};
    reader.read(range, terms.emplace_back(range.numel));
  }
  assign_sum(terms, buffer);
}

Manifest manifest_from(const ForeignCheckpoint& foreign) {
  Manifest manifest{.applied_steps = foreign.applied_steps, .skipped_steps = foreign.skipped_steps};
  if (foreign.credit > 0) {
    manifest.loss_scale = {
        .scale = foreign.loss_scale, .credit = foreign.credit, .clean_steps = foreign.clean_steps};
  }
  manifest.values[kScheduleStart] = static_cast<double>(foreign.applied_steps - foreign.schedule_steps);
  for (const ForeignCheckpoint::Parameter& saved : foreign.parameters) {
    manifest.tensors.push_back({.parameter = ParameterShape{saved.name, saved.shape},
                                .slots = saved.slots,
                                .updates = saved.updates});
  }
  return manifest;
}

void load_foreign(const Adopted& model, const fs::path& path, const LoadOptions& options) {
  ForeignCheckpoint foreign;
  Manifest manifest;
  Match found;
  checkpoint::Group& group = process().writer->group();
  group.on_all([&] {
    options.foreign(foreign);
    manifest = manifest_from(foreign);
    try {
      found = match(model, {}, manifest, options);
    } catch (const InputError& error) {
      throw InputError("{} does not fit the model: {}", path.string(), error.what());
    }
  });
  const StateReader read = [&](const StateRange& range, std::span<float> out) {
    foreign.read(range.parameter, range.slot, range.begin,
                 at::from_blob(out.data(), {range.numel}, at::kFloat));
  };
  load_parameters(*model.shards, manifest, read, found, options);
  // No rank goes on, and perhaps deletes the files, while another still reads.
  group.sum(0);
}

/// What is absent or empty is a first run; anything else that holds no checkpoint is a mistake.
bool holds_nothing(const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return true;
  return fs::is_directory(path, ignored) && checkpoint::OutputFolder(path).entries().empty() &&
         checkpoint::owner_of(path) == checkpoint::Owner::kUnknown &&
         !fs::exists(path / checkpoint::kManifestFile, ignored) && !fs::exists(path / "latest", ignored);
}

}  // namespace

fs::path save(const Adopted& model, const fs::path& folder, const SaveOptions& options, SaveKind kind,
              std::optional<int> recoverable_engine, std::int64_t global_batch) {
  Process& all = process();
  zero::Engine& engine = *model.shards->engine;
  const std::vector<NamedTensor> buffers = model.buffers();
  const std::int64_t step = model.steps();
  model.enter(worker::Phase::kSaving, step);
  const auto resume = c10::make_scope_exit([&] { model.enter(worker::Phase::kForward, step + 1); });
  engine.barrier(zero::Barrier::kSave);
  const zero::PlainMode plain;
  all.writer->wait();
  checkpoint::Group& group = all.writer->group();

  worker::Save save{.manifest = zero::manifest_of(engine), .may_fail = kind == SaveKind::kByTheClock};
  Manifest& manifest = save.manifest;
  manifest.step = step;
  manifest.temporary = kind == SaveKind::kByTheClock;
  manifest.global_batch = global_batch;
  if (options.without_frozen) leave_out_frozen(engine, manifest);
  if (const std::int64_t start = model.shards->schedule_start; start != 0)
    manifest.values[kScheduleStart] = static_cast<double>(start);
  if (kind != SaveKind::kOwn) manifest.values[kAutomatic] = 1;
  if (group.sum(recoverable_engine ? 0 : 1) == 0) manifest.values[kRecoverable] = *recoverable_engine;
  std::string& run_id = model.shards->run_id;
  if (run_id.empty()) run_id = fmt::format("{}-{}", group.token(), ++all.runs_named);
  manifest.run[checkpoint::kRunId] = run_id;
  Attachments attachments = options.attachments;
  attachments[checkpoint::kRankStatesFile] = gather_rank_states(options.rank_state);
  // Each rank may have made up a name of its own, as for a temporary folder.
  const checkpoint::OutputFolder output(*group.first(fs::absolute(folder).string()));
  group.on_rank_zero([&] {
    check_names(options.attachments);
    if (checkpoint::is_checkpoint(output.path())) {
      throw InputError("{} is a checkpoint itself; save into the folder above it", output.path().string());
    }
    add_buffers(buffers, save);
    std::error_code error;
    fs::create_directories(output.path(), error);
    if (error) throw Error("cannot create {}: {}", output.path().string(), error.message());
    output.remove_partials();
  });

  const bool reports =
      all.reporter == model.shards.get() && kind != SaveKind::kIncomplete && !model.shards->saves_delegated;
  all.writer->open(engine, output,
                   {.attachments = std::move(attachments),
                    .keep = options.keep,
                    .published = std::bind_front(set_aside_later, output)},
                   reports);
  all.writer->save(std::move(save));
  if (kind == SaveKind::kByTheClock) return output.checkpoint(step);
  all.writer->wait();
  // Rank 0 prunes after it has published.
  group.sum(0);
  return output.checkpoint(step);
}

std::optional<LoadedCheckpoint> load(const Adopted& model, const fs::path& path, const LoadOptions& options) {
  zero::Engine& engine = *model.shards->engine;
  const std::vector<NamedTensor> buffers = model.buffers();
  engine.barrier(zero::Barrier::kLoad);
  const zero::PlainMode plain;
  Process& all = process();
  all.writer->wait();
  if (options.foreign) {
    load_foreign(model, path, options);
    return LoadedCheckpoint{.path = path};
  }
  checkpoint::Group& group = all.writer->group();

  bool nothing = false;
  group.on_rank_zero([&] { nothing = holds_nothing(path); });
  if (group.sum(nothing ? 1 : 0) > 0) return std::nullopt;
  const auto reader = checkpoint::open_newest(fs::absolute(path), group, all.progress, all.notify);
  Match found;
  group.on_all([&] {
    try {
      found = match(model, buffers, reader->manifest(), options);
    } catch (const InputError& error) {
      throw InputError("{} does not fit the model: {}", reader->folder().string(), error.what());
    }
  });
  if (options.inspect) options.inspect(reader->attachments());
  load_parameters(*model.shards, reader->manifest(), std::bind_front(&checkpoint::Reader::read, reader.get()),
                  found, options);
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (found.buffers[i] != nullptr) load_buffer(*reader, *found.buffers[i], buffers[i].tensor);
  }
  const auto run_id = reader->manifest().run.find(checkpoint::kRunId);
  if (options.training_state && run_id != reader->manifest().run.end()) model.shards->run_id = run_id->second;
  LoadedCheckpoint loaded{.path = reader->folder(), .attachments = reader->attachments()};
  const auto rank_states = loaded.attachments.extract(checkpoint::kRankStatesFile);
  if (options.training_state && !rank_states.empty())
    loaded.rank_state = restore_rank_state(rank_states.mapped());
  // No rank goes on, and perhaps prunes, while another still reads.
  group.sum(0);
  return loaded;
}

}  // namespace shardrun::library

namespace shardrun {

SavedWeights::SavedWeights(const std::filesystem::path& path) {
  checkpoint::Group alone;
  reader_ =
      checkpoint::open_newest(std::filesystem::absolute(path), alone, ignore_progress,
                              [](const std::string& line) { fmt::print(stderr, "shardrun: {}\n", line); });
}

std::vector<std::pair<std::string, std::vector<std::int64_t>>> SavedWeights::shapes() const {
  std::vector<std::pair<std::string, std::vector<std::int64_t>>> shapes;
  shapes.reserve(reader_->manifest().tensors.size());
  for (const checkpoint::TensorRecord& record : reader_->manifest().tensors)
    shapes.emplace_back(record.parameter.name, record.parameter.shape);
  return shapes;
}

Attachments SavedWeights::attachments() const { return reader_->attachments(); }

void SavedWeights::read(const std::string& name, const at::Tensor& out) const {
  const std::vector<checkpoint::TensorRecord>& records = reader_->manifest().tensors;
  const auto record = std::ranges::find_if(
      records, [&](const checkpoint::TensorRecord& one) { return one.parameter.name == name; });
  TORCH_CHECK(record != records.end() && out.is_cpu() && out.is_contiguous() &&
                  record->parameter.shape == library::shape_of({name, out}).shape,
              "that tensor cannot take the checkpoint's ", name);
  if (out.scalar_type() != at::kFloat) return library::load_buffer(*reader_, *record, out);
  reader_->read({name, kMasterSlot, 0, out.numel()}, std::span(out.mutable_data_ptr<float>(), out.numel()));
}

}  // namespace shardrun
