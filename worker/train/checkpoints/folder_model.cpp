#include "worker/train/checkpoints/folder_model.h"

#include <algorithm>

#include "runtime/base/model_folder.h"
#include "runtime/base/numbers.h"
#include "runtime/base/text.h"
#include "runtime/onnx/trainable_graph.h"

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;
using checkpoint::Claim;

// These names are in users' folders, so they must not change.
constexpr const char* kExportRecord = ".shardrun/export.json";
constexpr const char* kExportStep = "step";

RunFacts finished_model_in(const fs::path& folder) {
  const RunFacts facts = read_strings(folder / kExportRecord);
  const checkpoint::FileClaims claims(folder, run_id(facts));
  const bool is_there = std::ranges::any_of(model_files_in(folder), [&](const std::string& name) {
    return is_weights_name(name) &&
           (!TrainingSettings::are_in(facts) || claims.claim_on(folder, name) == Claim::kReplace);
  });
  return is_there ? facts : RunFacts();
}

std::int64_t exported_step(const RunFacts& facts) {
  return to_number<std::int64_t>(fact(facts, kExportStep)).value_or(0);
}

[[noreturn]] void refuse_finished_model(const fs::path& folder, const std::string& difference) {
  throw InputError(
      "{} holds the finished model of another run: {}. Use another output_dir, or set overwrite_output_dir",
      folder.string(), difference);
}

}  // namespace

std::int64_t finished_step(const fs::path& folder) { return exported_step(finished_model_in(folder)); }

void give_up_files(const fs::path& folder, const checkpoint::ModelExport& model,
                   const std::vector<std::string>& names, checkpoint::FileClaims& claims) {
  const bool is_model = std::ranges::any_of(model_files_in(folder), is_weights_name);
  for (const std::string& name : names) {
    claims.add(is_model || model.attachments.contains(name) ? Claim::kReplace : Claim::kSetAside, folder,
               {name});
  }
}

FolderModel::FolderModel(const Workload& run, const RunIdentity& identity)
    : run_(run),
      identity_(identity),
      folder_(run.job.output_dir),
      claims_(folder_, run_id(identity.facts())),
      finished_(finished_model_in(folder_)) {}

bool FolderModel::is_input(const std::string& name) const {
  const fs::path config = run_.job.model.config_name;
  std::vector<fs::path> inputs{run_.weights_folder / name, config};
  if (!is_weights_name(name)) inputs.insert(inputs.end(), {run_.tokenizer_folder / name, config / name});
  if (run_.graph) inputs.push_back(run_.graph->file());
  return std::ranges::any_of(inputs, [&](const fs::path& input) {
    std::error_code ignored;
    return input.is_absolute() && fs::equivalent(input, folder_ / name, ignored);
  });
}

void FolderModel::check_finished_model(const std::string& difference, const RunStart& start) const {
  const bool overwrite = run_.job.overwrite_output_dir;
  if (trains_in_place(run_) && start.checkpoint() == nullptr) {
    if (!identity_.was_trained_in_place_on_these_rows(finished_) ||
        (overwrite && !start.restarted() && !start.requeued()))
      return;
    throw InputError(
        "{} has been trained in place on these rows already, and this job would train it a second time. To "
        "do that, set overwrite_output_dir; the model from before is in superseded-model",
        folder_.string());
  }
  // What a checkpoint also holds is not lost when the run goes on from there.
  if (!overwrite && !difference.empty() && exported_step(finished_) > start.saved_step()) {
    refuse_finished_model(folder_, difference);
  }
}

void FolderModel::claim(const checkpoint::ModelExport& model, const RunStart& start) {
  std::string difference;
  if (!finished_.empty()) {
    const fs::path config = folder_ / checkpoint::kConfigFile;
    difference = identity_.difference_from_export(finished_, fs::exists(config) ? read_file(config) : "");
    check_finished_model(difference, start);
  }
  if (start.restarted()) return;

  std::vector<std::string> others = checkpoint::files_in_the_way(folder_, model);
  std::erase_if(others, [&](const std::string& name) {
    return is_input(name) || claims_.claim_on(folder_, name) != Claim::kNone;
  });
  if (start.sets_others_aside()) {
    claims_.add(Claim::kSetAside, folder_, others);
  } else if (run_.job.overwrite_output_dir) {
    give_up_files(folder_, model, others, claims_);
  } else if (!difference.empty() && std::ranges::any_of(others, is_weights_name)) {
    refuse_finished_model(folder_, difference);
  } else if (!others.empty()) {
    throw InputError(
        "{} holds {}, which this run did not write and its export would replace or remove. Use another "
        "output_dir, move {} away, or set overwrite_output_dir",
        folder_.string(), some_of(others, 5), others.size() == 1 ? "it" : "them");
  }
  // The same run's model stays on record, and so protected, until it has been trained again.
  if (!difference.empty() || run_id(finished_) != run_id(identity_.facts()))
    fs::remove(folder_ / kExportRecord);
}

void FolderModel::record(std::int64_t step) const {
  RunFacts facts = identity_.facts();
  facts[kExportStep] = std::to_string(step);
  write_strings(folder_ / kExportRecord, facts);
}

}  // namespace shardrun::worker
