#include <csignal>
#include <filesystem>
#include <string_view>

#include "runtime/base/text.h"
#include "runtime/checkpoint/model_export.h"
#include "runtime/checkpoint/start.h"
#include "runtime/onnx/file/graph_export.h"
#include "worker/train/checkpoints/folder_model.h"
#include "worker/train/commands.h"

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;
using checkpoint::FloatType;

constexpr std::string_view kUsage =
    "usage: shardrun export CHECKPOINT OUT [--dtype fp32|bf16|fp16] [--overwrite_output_dir]";

struct ExportArguments {
  std::vector<fs::path> folders;
  FloatType type = FloatType::kF32;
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
    if (*word == "--dtype") {
      arguments.type = parse_type(++word == words.end() ? "" : *word);
    } else if (word->starts_with("--dtype=")) {
      arguments.type = parse_type(word->substr(word->find('=') + 1));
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

void export_newest(const ExportArguments& arguments) {
  const fs::path& to = arguments.folders[1];
  checkpoint::Group alone;
  const auto source = checkpoint::open_newest(arguments.folders[0], alone, ignore_progress, tell);
  checkpoint::ModelExport model = checkpoint::model_of(*source, arguments.type);
  const bool is_graph = model.attachments.contains(onnx::kSkeletonFile);
  if (is_graph && arguments.type != FloatType::kF32) {
    throw InputError("--dtype does not apply to an ONNX graph, whose weights keep their types; remove it");
  }
  if (is_graph) onnx::export_as_graph(model, model.attachments.at(onnx::kSkeletonFile));
  if (checkpoint::is_checkpoint(to)) {
    throw InputError("{} is a checkpoint, and exporting into it would damage it; name another folder",
                     to.string());
  }
  checkpoint::FileClaims claims = claims_of(*source);
  claim_destination(to, model, arguments.overwrite, claims);
  try {
    checkpoint::Disk().create_folder(to);
  } catch (const Error& error) {
    throw InputError("{}", error.what());
  }
  try {
    checkpoint::export_checkpoint(*source, model, to, claims, tell);
  } catch (const checkpoint::RangeError& error) {
    throw InputError("{}{}", error.what(), is_graph ? "" : "; give a wider --dtype");
  }
  fmt::print(
      "exported {} to {} ({}, {})\n", source->folder().string(), to.string(),
      is_graph ? "ONNX" : checkpoint::torch_name(arguments.type),
      format_bytes(fs::file_size(to / (is_graph ? model.files->names()[0] : checkpoint::kWeightsFile))));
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
