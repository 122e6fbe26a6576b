#include <csignal>
#include <filesystem>
#include <string_view>

#include "runtime/base/text.h"
#include "runtime/checkpoint/export_plan.h"
#include "runtime/checkpoint/start.h"
#include "runtime/hub/hub.h"
#include "runtime/onnx/file/graph_export.h"
#include "worker/train/checkpoints/finished_adapter.h"
#include "worker/train/checkpoints/folder_model.h"
#include "worker/train/commands.h"

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;
using checkpoint::FloatType;

constexpr std::string_view kUsage =
    "usage: shardrun export CHECKPOINT OUT [--dtype fp32|bf16|fp16] [--merge] "
    "[--base_model_name_or_path MODEL] [--overwrite_output_dir]";

struct ExportArguments {
  std::vector<fs::path> folders;
  checkpoint::ExportRequest request;
  bool overwrite = false;
};

FloatType parse_type(const std::string& text) {
  const std::string name = lower_case(text);
  if (name == "fp32" || name == "float32") return FloatType::kF32;
  if (name == "bf16" || name == "bfloat16") return FloatType::kBf16;
  if (name == "fp16" || name == "float16") return FloatType::kF16;
  throw InputError("--dtype is '{}'; use fp32, bf16 or fp16", text);
}

ExportArguments parse_export(const std::vector<std::string>& words) {
  ExportArguments arguments;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const std::string option = word->substr(0, word->find('='));
    const auto value = [&] {
      if (option != *word) return word->substr(option.size() + 1);
      return word + 1 == words.end() ? std::string() : *++word;
    };
    if (option == "--dtype") {
      arguments.request.type = parse_type(value());
    } else if (option == "--base_model_name_or_path" || option == "--base-model-name-or-path") {
      arguments.request.base_model = value();
      if (arguments.request.base_model.empty()) throw InputError("{} needs a folder or a hub id", option);
    } else if (*word == "--merge") {
      arguments.request.merge = true;
    } else if (*word == "--overwrite_output_dir" || *word == "--overwrite-output-dir") {
      arguments.overwrite = true;
    } else if (word->empty() || word->starts_with('-')) {
      throw InputError("export does not take '{}'; {}", *word, kUsage);
    } else {
      arguments.folders.emplace_back(*word);
    }
  }
  if (arguments.folders.size() != 2) {
    throw InputError("export takes two folders, not {}; {}", arguments.folders.size(), kUsage);
  }
  if (!arguments.request.base_model.empty() && !arguments.request.merge) {
    throw InputError("--base_model_name_or_path applies only to a merge; add --merge, or remove it");
  }
  return arguments;
}

void tell(const std::string& line) { fmt::print(stderr, "shardrun: {}\n", line); }

/// A run's claims are in its output folder. There are none for a checkpoint that was taken out of that, or
/// that says nothing about its run.
checkpoint::FileClaims claims_of(const checkpoint::Reader& source) {
  const checkpoint::Manifest& manifest = source.manifest();
  const checkpoint::OutputFolder home(fs::canonical(source.folder()).parent_path());
  if (manifest.run.empty() || !checkpoint::same_folder(source.folder(), home.checkpoint(manifest.step)))
    return {};
  // A Python program that saves under tags has a folder for each, beside the file that names the latest.
  const bool tagged =
      fs::is_regular_file(home.path().parent_path() / "latest") && !fs::exists(home.path() / ".shardrun");
  return {tagged ? home.path().parent_path() : home.path(), run_id(manifest.run)};
}

/// Unless asked, an export replaces only earlier exports of its own run.
void claim_destination(const fs::path& to, const checkpoint::ModelExport& model, bool overwrite,
                       checkpoint::FileClaims& claims) {
  std::vector<std::string> others = checkpoint::files_in_the_way(to, model);
  std::erase_if(others, [&](const std::string& name) {
    return claims.claim_on(to, name) == checkpoint::Claim::kReplace;
  });
  if (overwrite) return give_up_files(to, model, others, claims);
  if (!others.empty()) {
    throw InputError(
        "{} holds {}, which this run did not write and the export would replace or remove. Name another "
        "folder, or add --overwrite_output_dir",
        to.string(), some_of(others, 5));
  }
  const std::vector<checkpoint::Entry> saved = checkpoint::OutputFolder(to).entries();
  if (const std::int64_t step = finished_step(to); step > (saved.empty() ? 0 : saved.front().step)) {
    throw InputError(
        "{} holds the run's finished model of step {}, which no checkpoint has. Name another folder, or add "
        "--overwrite_output_dir",
        to.string(), step);
  }
}

fs::path fetch_model(const std::string& name, const std::string& revision) {
  const hub::Request request{
      .name_or_path = name, .revision = revision, .files = {checkpoint::kConfigFile}, .weights = true};
  return hub::fetch(request, ignore_progress, tell);
}

void write_part(const fs::path& source, const checkpoint::ExportPart& part, const fs::path& to,
                checkpoint::FileClaims& claims) {
  const checkpoint::ModelExport& model = part.model;
  const bool is_graph = model.files != nullptr;
  try {
    checkpoint::Disk().create_folder(to);
  } catch (const Error& error) {
    throw InputError("{}", error.what());
  }
  try {
    checkpoint::Group alone;
    checkpoint::export_model(checkpoint::OutputFolder(to), model, part.ranges, part.read, alone, claims,
                             ignore_progress, tell);
  } catch (const checkpoint::RangeError& error) {
    throw InputError("{}{}", error.what(), is_graph ? "" : "; give a wider --dtype");
  }
  fmt::print("exported {} to {} ({}{}, {})\n", source.string(), to.string(),
             part.description.empty() ? "" : part.description + ", ",
             is_graph ? "ONNX" : checkpoint::torch_name(model.type),
             format_bytes(fs::file_size(to / (is_graph ? model.files->names()[0] : model.weights_file))));
}

void write_parts(const fs::path& source, std::vector<checkpoint::ExportPart> parts,
                 checkpoint::FileClaims claims, const ExportArguments& arguments) {
  if (checkpoint::ModelExport& model = parts[0].model; model.attachments.contains(onnx::kSkeletonFile)) {
    if (arguments.request.type != FloatType::kF32) {
      throw InputError("--dtype does not apply to an ONNX graph, whose weights keep their types; remove it");
    }
    onnx::export_as_graph(model, model.attachments.at(onnx::kSkeletonFile));
  }
  const auto folder_of = [&](const checkpoint::ExportPart& part) {
    return part.subfolder.empty() ? arguments.folders[1] : arguments.folders[1] / part.subfolder;
  };
  for (const checkpoint::ExportPart& part : parts) {
    if (checkpoint::is_checkpoint(folder_of(part))) {
      throw InputError("{} is a checkpoint, and exporting into it would damage it; name another folder",
                       folder_of(part).string());
    }
    claim_destination(folder_of(part), part.model, arguments.overwrite, claims);
  }
  for (const checkpoint::ExportPart& part : parts) write_part(source, part, folder_of(part), claims);
}

/// A job's finished adapter comes before all but a later checkpoint, since it may be the best one's.
void export_newest(const ExportArguments& arguments) {
  const fs::path& from = arguments.folders[0];
  checkpoint::ExportRequest request = arguments.request;
  request.find_model = fetch_model;
  if (fs::exists(from / checkpoint::kAdapterWeightsFile) && !checkpoint::is_checkpoint(from)) {
    const std::vector<checkpoint::Entry> saved = checkpoint::OutputFolder(from).entries();
    const bool is_newest = finished_step(from) >= (saved.empty() ? 1 : saved.front().step);
    if (const auto adapter = is_newest ? open_finished_adapter(from) : std::nullopt) {
      return write_parts(from, checkpoint::plan_export(*adapter, request, tell),
                         {from, run_id(adapter->manifest.run)}, arguments);
    }
    if (saved.empty()) {
      throw InputError(
          "{} holds an adapter, but is not the output_dir in which a job finished it. Name that folder or a "
          "checkpoint, or merge the adapter with PEFT's merge_and_unload",
          from.string());
    }
  }
  checkpoint::Group alone;
  const auto source = checkpoint::open_newest(from, alone, ignore_progress, tell);
  write_parts(source->folder(), checkpoint::plan_export(*source, request, tell), claims_of(*source),
              arguments);
}

/// `source` itself, and the checkpoints in it.
std::vector<fs::path> checkpoints_at(const fs::path& source) {
  std::vector<fs::path> paths;
  if (checkpoint::is_checkpoint(source)) paths.push_back(source);
  for (const checkpoint::Entry& entry : checkpoint::OutputFolder(source).entries())
    paths.push_back(entry.path);
  return paths;
}

}  // namespace

int export_command(const std::vector<std::string>& words) {
  const ExportArguments parsed = parse_export(words);
  // A limit on file size then gives an error that names the file, as a full disk does.
  std::signal(SIGXFSZ, SIG_IGN);
  const std::vector<fs::path> before = checkpoints_at(parsed.folders[0]);
  try {
    export_newest(parsed);
  } catch (const std::exception& error) {
    for (const fs::path& path : before) {
      if (fs::exists(path) || std::string_view(error.what()).find(path.string()) == std::string_view::npos)
        continue;
      throw Error(
          "{} was removed during the export, as a running job prunes its checkpoints. Export again, or stop "
          "the job first",
          path.string());
    }
    throw;
  }
  return 0;
}

}  // namespace shardrun::worker
