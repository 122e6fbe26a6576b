#include "runtime/config/source.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <optional>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/base/checkpoint_folders.h"
#include "runtime/base/error.h"
#include "runtime/config/reader.h"
#include "runtime/config/syntax.h"
#include "runtime/config/values.h"

namespace shardrun::config {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Entry, value, origin, source, automatic)

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

struct CommandLine {
  std::optional<std::string> job_file;
  /// Each flag's spelling and value, by the table's name. As with argparse, the last of a repeated flag
  /// counts.
  std::map<std::string, std::pair<std::string, Json>> flags;
};

/// The long form of one of torchrun's or DeepSpeed's short flags. Any other word stays as it is.
std::string spelled_out(const std::string& word) {
  static const std::map<std::string, std::string> flags = {
      {"-m", "--module"},  {"-r", "--redirects"}, {"-t", "--tee"},  {"-H", "--hostfile"},
      {"-i", "--include"}, {"-e", "--exclude"},   {"-q", "--quiet"}};
  const auto found = flags.find(word);
  return found == flags.end() ? word : found->second;
}

bool is_flag(const std::string& word) { return spelled_out(word).starts_with("--"); }

/// Whether a word that a flag could do without ends that flag's values.
bool ends_values(const std::string& word) {
  const fs::path extension = fs::path(word).extension();
  return is_flag(word) || extension == ".json" || extension == ".yaml" || extension == ".yml" ||
         extension == ".py";
}

Place flag_place() { return {.origin = Origin::kFlag, .folder = fs::current_path()}; }

bool is_switch(const Key& key) {
  return key.type.shape == Shape::kBoolean ||
         (key.key_class == KeyClass::kUnsupported && (key.fallback == "true" || key.fallback == "false"));
}

/// A shell turns a pattern into several arguments. One that could be the job file is taken for it.
Json take_files(const std::vector<std::string>& arguments, std::size_t& next) {
  const fs::path extension = fs::path(arguments[next]).extension();
  const bool job_file_seen = !arguments[0].starts_with("--");
  Json files = Json::array({arguments[next++]});
  while (next < arguments.size() && !arguments[next].starts_with('-') &&
         (job_file_seen || (fs::path(arguments[next]).extension() == extension && extension != ".json"))) {
    files.push_back(arguments[next++]);
  }
  return files.size() == 1 ? files[0] : files;
}

/// The value of the flag before `next`, which moves past it.
Json take_value(const Key& key, const std::vector<std::string>& arguments, std::size_t& next) {
  const auto available = [&] { return next < arguments.size() && !arguments[next].starts_with("--"); };
  const Shape shape = key.type.shape;
  const bool several = shape == Shape::kAny || shape == Shape::kList || shape == Shape::kChoices;
  if (is_switch(key) || several) {
    // Neither needs a value, so the job file may follow them.
    Json values = Json::array();
    while (available() && !ends_values(arguments[next]) && (values.empty() || !is_switch(key))) {
      values.push_back(arguments[next++]);
    }
    if (values.size() > 1) return values;
    if (values.size() == 1) return values[0];
    if (shape != Shape::kList) return true;
  }
  if (available() && shape == Shape::kFiles) return take_files(arguments, next);
  if (available()) return arguments[next++];
  if (key.name == "resume_from_checkpoint") return true;
  throw InputError("--{} needs a value: {}", key.name, describe(key.type));
}

/// An unknown flag takes the words that look like its values with it.
void take_flag(const std::vector<std::string>& arguments, std::size_t& next, Reader& reader,
               CommandLine& line) {
  const std::string argument = spelled_out(arguments[next++]);
  const std::size_t equals = argument.find('=');
  const bool bare = equals == std::string::npos;
  std::string name = argument.substr(0, equals).substr(2);
  std::ranges::replace(name, '-', '_');
  const bool negates = bare && name.starts_with("no_") && key_table().find(name) == nullptr;
  if (const Key* off = negates ? key_table().find(name.substr(3)) : nullptr;
      off != nullptr && is_switch(*off)) {
    line.flags[off->name] = {name.substr(3), Json(false)};
  } else if (const Key* key = reader.find("", name, flag_place())) {
    const Json value = bare ? take_value(*key, arguments, next) : Json(argument.substr(equals + 1));
    line.flags[key->name] = {name, value == "None" || value == "null" ? Json() : value};
  } else if (bare && next < arguments.size() && !is_flag(arguments[next])) {
    ++next;
    while (next < arguments.size() && !ends_values(arguments[next])) ++next;
  }
}

CommandLine parse_command_line(const std::vector<std::string>& arguments, Reader& reader) {
  CommandLine line;
  for (std::size_t next = 0; next < arguments.size();) {
    reader.attempt([&] {
      if (is_flag(arguments[next])) return take_flag(arguments, next, reader, line);
      const std::string& argument = arguments[next++];
      if (line.job_file || argument.starts_with('-')) {
        throw InputError("unexpected argument \"{}\"; give one job file, and settings as --key value",
                         argument);
      }
      line.job_file = argument;
    });
  }
  return line;
}

/// The keys of the job file that no flag overrides; the files that the others name need not exist.
void read_job_file(const CommandLine& line, Reader& reader) {
  const fs::path path = absolute_path(*line.job_file, fs::current_path());
  if (path.extension() == ".py") {
    throw InputError(
        "{} is a Python script; shardrun is the trainer itself, so give only the script's flags or its JSON "
        "file",
        *line.job_file);
  }
  const Json job = reader.read_file(path, path.extension() == ".yaml" || path.extension() == ".yml");
  // A pipe has no folder that its paths could mean.
  const Place place{
      .origin = Origin::kJobFile,
      .file = path.filename().string(),
      .folder = fs::is_regular_file(path) && path != "/dev/stdin" ? path.parent_path() : fs::current_path()};
  for (const auto& [name, value] : job.items()) {
    if (is_comment(name)) continue;
    const Key* key = reader.find("", name, place);
    if (key == nullptr) continue;
    const bool other_warmup = key->name.starts_with("warmup_") &&
                              (line.flags.contains("warmup_steps") || line.flags.contains("warmup_ratio"));
    if (!line.flags.contains(key->name) && !other_warmup) reader.read(name, value, place);
  }
}

void follow_deepspeed_config_file(const fs::path& accelerate_folder, Reader& reader) {
  const auto named = reader.entries().find("accelerate_config.deepspeed_config.deepspeed_config_file");
  if (named == reader.entries().end() || reader.entries().contains("deepspeed")) return;
  const auto type = reader.entries().find("accelerate_config.distributed_type");
  if (type == reader.entries().end() || type->second.value != "DEEPSPEED") return;
  const Entry entry = named->second;
  // Accelerate itself looks in the working folder.
  for (const fs::path& folder : {accelerate_folder, fs::current_path()}) {
    const fs::path path = absolute_path(entry.value, folder);
    if (!path_exists(path)) continue;
    reader.read("deepspeed", path.string(), flag_place());
    return;
  }
  throw InputError("{} is \"{}\", which is neither in {} nor in the working folder", entry.source,
                   entry.value, accelerate_folder.string());
}

/// Workers take the first visible GPUs, so any other choice has to be made in the environment.
void check_gpu_ids(const Entries& entries) {
  const auto entry = entries.find("accelerate_config.gpu_ids");
  const auto device = entries.find("device");
  if (entry == entries.end() || (device != entries.end() && device->second.value == "cpu")) return;
  const std::vector<std::string> ids = split(entry->second.value, "\n[]");
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (ids == std::vector<std::string>{"all"} || (visible != nullptr && split(visible, ",") == ids)) return;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] != std::to_string(i)) {
      throw InputError("{0} is {1}, which is supported only together with CUDA_VISIBLE_DEVICES={1}; set that",
                       entry->second.source, fmt::join(ids, ","));
    }
  }
}

void check_input(const std::string& path, const Entry& entry, bool must_be_file) {
  if (!path_exists(path)) {
    const bool pattern = must_be_file && path.find_first_of("*?") != std::string::npos;
    throw InputError(
        "{} is {}, which {}{}", entry.source, path, pattern ? "matches no file" : "does not exist",
        entry.origin == Origin::kJobFile ? "; a relative path starts at the job file's folder" : "");
  }
  if (must_be_file && fs::is_fifo(path)) {
    throw InputError("{} is {}, which is a pipe, and every worker has to read it; name a file", entry.source,
                     path);
  }
  if (must_be_file && fs::is_directory(path)) {
    throw InputError("{0} is {1}, which is a folder; name a file, or a pattern such as {1}/train-*",
                     entry.source, path);
  }
}

void check_paths(const Entries& entries) {
  for (const Key& key : key_table().keys()) {
    const auto entry = entries.find(key.name);
    if (key.type.shape != Shape::kFiles || entry == entries.end()) continue;
    for (const std::string& path : split(entry->second.value, "\n")) check_input(path, entry->second, true);
  }
  const Entry& output = entries.at("output_dir");
  // A run that has saved may have pruned the checkpoint that it began from.
  const auto start = entries.find("resume_from_checkpoint");
  if (start != entries.end() && start->second.value.starts_with('/') &&
      checkpoints_in(output.value).empty()) {
    check_input(start->second.value, start->second, false);
  }
  if (path_exists(output.value) && !fs::is_directory(output.value)) {
    throw InputError("{} is {}, which is a file; name a folder", output.source, output.value);
  }
}

JobSource pack(const Entries& entries, const std::vector<std::string>& ignored) {
  for (const auto& [name, entry] : entries) {
    const Json item = entry;
    if (item.dump(-1, ' ', false, Json::error_handler_t::ignore) !=
        item.dump(-1, ' ', false, Json::error_handler_t::replace)) {
      throw InputError("{} is {}, which is not UTF-8 text", entry.source, show(entry.value));
    }
  }
  return {Json{{"entries", entries}, {"ignored", ignored}}.dump()};
}

}  // namespace

JobSource read_job(const std::vector<std::string>& arguments) {
  PartialJob job = read_partial_job(arguments);
  if (!job.problem.empty()) throw InputError("{}", job.problem);
  return std::move(job.source);
}

PartialJob read_partial_job(const std::vector<std::string>& arguments) {
  if (arguments.empty()) {
    throw InputError("no job was given; name a JSON file, or give --model_name_or_path and --train_file");
  }
  Reader reader;
  const CommandLine line = parse_command_line(arguments, reader);
  const bool malformed = !reader.problems().empty();
  if (line.job_file) reader.attempt([&] { read_job_file(line, reader); });
  for (const auto& [key, flag] : line.flags) reader.read(flag.first, flag.second, flag_place());
  reader.attempt([&] { follow_deepspeed_config_file(reader.accelerate_folder(), reader); });

  Entries entries = reader.entries();
  const fs::path default_output = fs::current_path() / key_table().find("output_dir")->fallback;
  entries.try_emplace("output_dir", Entry{.value = default_output.string(), .source = "default"});
  reader.attempt([&] { check_gpu_ids(entries); });
  reader.attempt([&] { check_paths(entries); });
  PartialJob job{.source = pack({}, {})};
  reader.attempt([&] { job.source = pack(entries, reader.ignored()); });
  job.problem = reader.problems();
  if (malformed) throw InputError("{}", job.problem);
  job.files = reader.files();
  return job;
}

Settings read_deepspeed(const std::string& configuration) {
  Reader reader;
  reader.read("deepspeed", configuration,
              {.origin = Origin::kDeepSpeedFile, .file = "the call", .folder = fs::current_path()});
  if (!reader.problems().empty()) throw InputError("{}", reader.problems());
  return unpack(pack(reader.entries(), reader.ignored()));
}

Settings read_run_flags(const std::map<std::string, std::string>& flags, std::vector<std::string>& ignored) {
  Reader reader;
  const auto read = [&](const std::string& name, const Json& value) {
    const Key* key = key_table().find(name);
    const bool honoured = key != nullptr && key->key_class == KeyClass::kHonoured;
    if (honoured) reader.read(name, value, flag_place());
    return honoured;
  };
  for (const auto& [name, text] : flags) {
    if (name != "rdzv_conf") {
      read(name, text);
      continue;
    }
    const Json members = parse_assignments(text, "--rdzv_conf");
    for (const auto& [member, value] : members.items()) {
      if (!read("rdzv_conf." + member, value)) ignored.push_back(member + " in --rdzv_conf");
    }
  }
  if (!reader.problems().empty()) throw InputError("{}", reader.problems());
  return Settings(reader.entries());
}

Settings unpack(const JobSource& source) {
  const Json packed = Json::parse(source.json);
  Settings settings(packed.at("entries").get<Entries>());
  const auto ignored = packed.at("ignored").get<std::vector<std::string>>();
  if (!ignored.empty()) {
    settings.note("ignored, as they do not change the result: {}", fmt::join(ignored, ", "));
  }
  return settings;
}

}  // namespace shardrun::config
