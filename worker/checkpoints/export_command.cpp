#include "worker/checkpoints/export_command.h"

#include <csignal>
#include <filesystem>
#include <string_view>

#include "runtime/base/text.h"
#include "runtime/checkpoint/model_export.h"
#include "runtime/checkpoint/start.h"
#include "runtime/onnx/file/graph_export.h"

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;
using checkpoint::FloatType;

constexpr std::string_view kUsage = "usage: shardrun export CHECKPOINT OUT [--dtype fp32|bf16|fp16]";

struct Arguments {
  std::vector<fs::path> folders;
  FloatType type = FloatType::kF32;
};

FloatType parse_type(const std::string& text) {
  const std::string name = lower_case(text);
  if (name == "fp32" || name == "float32") return FloatType::kF32;
  if (name == "bf16" || name == "bfloat16") return FloatType::kBf16;
  if (name == "fp16" || name == "float16") return FloatType::kF16;
  throw InputError("--dtype is '{}'; use fp32, bf16 or fp16", text);
}

Arguments parse(const std::vector<std::string>& words) {
  Arguments arguments;
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (*word == "--dtype") {
      arguments.type = parse_type(++word == words.end() ? "" : *word);
    } else if (word->starts_with("--dtype=")) {
      arguments.type = parse_type(word->substr(word->find('=') + 1));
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

void check_destination(const fs::path& folder) {
  try {
    checkpoint::Disk().create_folder(folder);
  } catch (const Error& error) {
    throw InputError("{}", error.what());
  }
}

void export_newest(const fs::path& from, const fs::path& to, FloatType type) {
  checkpoint::Group alone;
  const auto source = checkpoint::open_newest(from, alone, ignore_progress, [](const std::string& line) {
    fmt::print(stderr, "shardrun: {}\n", line);
  });
  const bool is_graph = fs::exists(source->folder() / onnx::kSkeletonFile);
  if (is_graph && type != FloatType::kF32) {
    throw InputError("--dtype does not apply to an ONNX graph, whose weights keep their types; remove it");
  }
  check_destination(to);
  std::string values = checkpoint::kWeightsFile;
  checkpoint::export_checkpoint(*source, to, type, ignore_progress, [&](checkpoint::ModelExport& model) {
    if (!is_graph) return;
    onnx::export_as_graph(model, model.attachments.at(onnx::kSkeletonFile));
    values = model.files->names()[0];
  });
  fmt::print("exported {} to {} ({}, {})\n", source->folder().string(), to.string(),
             is_graph ? "ONNX" : checkpoint::torch_name(type), format_bytes(fs::file_size(to / values)));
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

int export_command(const std::vector<std::string>& arguments) {
  const auto [folders, type] = parse(arguments);
  // A limit on file size then gives an error that names the file, as a full disk does.
  std::signal(SIGXFSZ, SIG_IGN);
  const std::vector<fs::path> before = checkpoints_at(folders[0]);
  try {
    export_newest(folders[0], folders[1], type);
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
