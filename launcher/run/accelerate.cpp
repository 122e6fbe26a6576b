#include "launcher/run/accelerate.h"

#include <algorithm>
#include <filesystem>
#include <optional>

#include <fmt/ranges.h>

#include "launcher/agent/inventory.h"
#include "launcher/run/accelerate_settings.h"
#include "launcher/sites/numbers.h"
#include "launcher/sites/slurm.h"
#include "runtime/base/error.h"
#include "runtime/config/keys.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

/// The file of --config_file, or else the one that `accelerate config` saves. Empty if there is neither.
fs::path accelerate_file_of(const RunArguments& arguments, const Environment& environment) {
  if (arguments.has("config_file")) {
    if (arguments.text("config_file").empty()) throw InputError("--config_file needs a value: FILE");
    return arguments.text("config_file");
  }
  if (arguments.accelerate.contains("cpu")) return {};
  fs::path cache = variable(environment, "XDG_CACHE_HOME");
  if (cache.empty()) cache = fs::path(variable(environment, "HOME")) / ".cache";
  fs::path home = variable(environment, "HF_HOME");
  if (home.empty()) home = cache / "huggingface";
  const fs::path saved = home / "accelerate/default_config.yaml";
  std::error_code ignored;
  return fs::is_regular_file(saved, ignored) ? saved : fs::path();
}

class AccelerateTranslator {
 public:
  AccelerateTranslator(RunArguments& arguments, const Environment& environment)
      : arguments_(arguments), environment_(environment), path_(accelerate_file_of(arguments, environment)) {
    if (!path_.empty()) file_ = read_accelerate_file(path_, arguments.ignored);
    if (!path_.empty() && !arguments.has("config_file"))
      launch_.notes.push_back(fmt::format("using {}, as `accelerate launch` would", path_.string()));
    values_ = arguments.accelerate;
    values_.insert(file_.begin(), file_.end());
    if (is_on("fp16")) values_.emplace("mixed_precision", "fp16");
    type_ = distributed_type();
  }

  AccelerateLaunch translate() {
    const int machines = count_machines();
    const bool by_hostfile = (machines > 1 || arguments_.has("hostfile")) && use_hostfile(machines);
    if (machines > 1 && !by_hostfile) use_main_process(machines);
    if (count("main_process_port") > 0) suggest("master_port", text("main_process_port"));
    if (!arguments_.has("include") && !arguments_.has("exclude")) count_processes(machines);
    if (!arguments_.has("hostfile") && !arguments_.has("agents")) fall_back_to_cpus();
    set_variables();
    return std::move(launch_);
  }

 private:
  std::string text(const std::string& name) const { return variable(values_, name); }
  bool is_on(const std::string& name) const { return text(name) == "true"; }
  /// 0 if it was not given. Accelerate takes -1 for that too.
  int count(const std::string& name) const {
    return text(name).empty() ? 0 : std::max(0, std::stoi(text(name)));
  }
  bool has_any(std::initializer_list<const char*> flags) const {
    return std::ranges::any_of(flags, [&](const char* flag) { return arguments_.has(flag); });
  }
  bool has_process_count() const { return has_any({"nproc_per_node", "num_gpus", "num_accelerators"}); }
  void suggest(const std::string& flag, const std::string& value) {
    if (!value.empty()) arguments_.flags.emplace(flag, value);
  }

  std::string distributed_type() const {
    const std::map<std::string, std::string>& flags = arguments_.accelerate;
    std::vector<std::string> asked;
    if (flags.contains("cpu")) asked.emplace_back("MULTI_CPU");
    if (flags.contains("multi_gpu")) asked.emplace_back("MULTI_GPU");
    if (flags.contains("use_deepspeed")) asked.emplace_back("DEEPSPEED");
    if (flags.contains("use_fsdp")) asked.emplace_back("FSDP");
    if (asked.size() > 1)
      throw InputError("give only one of --cpu, --multi_gpu, --use_deepspeed and --use_fsdp");
    if (!asked.empty()) return asked.front();
    const std::string type = values_.contains("distributed_type") ? text("distributed_type") : "MULTI_GPU";
    const bool asks_for_several = flags.contains("num_processes") || has_process_count();
    return type == "NO" && asks_for_several ? "MULTI_GPU" : type;
  }

  /// The count by which num_processes is divided.
  int count_machines() const {
    for (const char* flag : {"nnodes", "num_nodes"}) {
      if (const std::optional<int> given = parse_count(arguments_.text(flag))) return std::max(1, *given);
    }
    const int machines = count("num_machines");
    const std::optional<int> in_step = parse_count(variable(environment_, "SLURM_STEP_NUM_NODES"));
    if (!in_step || !slurm_step(environment_) || arguments_.has("standalone")) return std::max(1, machines);
    if (machines == 1 && *in_step > 1) {
      throw InputError("num_machines is 1, but srun has started {0} nodes; give --num_machines {0}",
                       *in_step);
    }
    return std::max(1, machines > 0 ? machines : *in_step);
  }

  /// Returns whether the machines are those of a hostfile.
  bool use_hostfile(int machines) {
    const std::string launcher = text("deepspeed_multinode_launcher");
    if (type_ == "DEEPSPEED" && launcher != "standard") suggest("hostfile", text("deepspeed_hostfile"));
    if (!arguments_.has("hostfile")) return false;
    suggest("exclude", text("deepspeed_exclusion_filter"));
    if (!arguments_.has("exclude")) suggest("include", text("deepspeed_inclusion_filter"));
    const bool is_counted = count("num_machines") > 0 || count("num_processes") > 0;
    if (is_counted && !has_any({"include", "exclude", "num_nodes"}))
      suggest("nnodes", std::to_string(machines));
    suggest("master_addr", text("main_process_ip"));
    if (launcher == "nossh") {
      suggest("no_ssh", "1");
      suggest("node_rank", text("machine_rank"));
    }
    return true;
  }

  /// For machines that each run the command.
  void use_main_process(int machines) {
    if (!arguments_.has("num_nodes")) suggest("nnodes", std::to_string(machines));
    const bool under_slurm = !slurm_job(environment_).empty();
    // Slurm's tasks all read the same file, so its machine_rank cannot be theirs.
    suggest("node_rank",
            under_slurm ? variable(arguments_.accelerate, "machine_rank") : text("machine_rank"));
    if (has_any({"rdzv_endpoint", "master_addr", "agents"})) return;
    const std::string host = text("main_process_ip");
    if (host.empty() && !under_slurm) {
      throw InputError("num_machines is {}, but nothing says where the first one is; give --main_process_ip",
                       machines);
    }
    if (text("rdzv_backend") == "c10d") suggest("rdzv_backend", "c10d");
    if (arguments_.text("rdzv_backend") == "c10d" && !host.empty()) {
      const int port = count("main_process_port");
      suggest("rdzv_endpoint", port > 0 ? fmt::format("{}:{}", host, port) : host);
    } else {
      suggest("master_addr", host);
    }
  }

  void count_processes(int machines) {
    if (has_process_count()) return;
    const int processes = count("num_processes");
    if (type_ == "NO") {
      if (processes > 1) arguments_.ignored.emplace_back("num_processes, since distributed_type is NO");
      suggest("nproc_per_node", "1");
    } else if (processes % machines != 0) {
      throw InputError("num_processes is {}, which {} machines cannot share equally; it counts them all",
                       processes, machines);
    } else if (processes > 0) {
      suggest("nproc_per_node", std::to_string(processes / machines));
    } else if (values_.contains("num_processes") && text("num_processes") != "-1") {
      throw InputError("num_processes is 0, but it must be at least 1");
    } else if (chooses_gpus()) {
      suggest("nproc_per_node", std::to_string(config::split(text("gpu_ids"), "[], ").size()));
    }
  }

  bool chooses_gpus() const { return !text("gpu_ids").empty() && text("gpu_ids") != "all"; }

  /// Without a GPU, Accelerate would have each process train by itself, on all the data.
  void fall_back_to_cpus() {
    if (type_ != "MULTI_GPU" && type_ != "FSDP") return;
    if (take_inventory(config::DeviceChoice::kAuto, {}).gpus > 0) return;
    launch_.notes.push_back(
        fmt::format("this host has no GPU, so distributed_type is MULTI_CPU in place of {}", type_));
    type_ = "MULTI_CPU";
  }

  /// Accelerate looks only in the working folder, but `train` also looks beside the file.
  void find_deepspeed_file() {
    const fs::path named = text("deepspeed_config_file");
    if (named.empty()) return;
    for (const fs::path& path : {named, path_.parent_path() / named}) {
      std::error_code ignored;
      if (!fs::is_regular_file(path, ignored)) continue;
      values_["deepspeed_config_file"] = path;
      return;
    }
    throw InputError("deepspeed_config_file is {}, which is not a file", named.string());
  }

  /// Accelerate refuses these keys beside a DeepSpeed file, which has its own values for them.
  std::string keys_from_file() const {
    std::vector<std::string> names;
    for (const AccelerateKey& key : accelerate_keys()) {
      if (key.block == "deepspeed_config" && file_.contains(key.name)) names.push_back(key.name);
    }
    if (file_.contains("mixed_precision") && !arguments_.accelerate.contains("mixed_precision"))
      names.emplace_back("mixed_precision");
    return fmt::to_string(fmt::join(names, ","));
  }

  bool applies(const AccelerateKey& key) const {
    if (key.block == "deepspeed_config") return type_ == "DEEPSPEED";
    if (key.block == "dynamo_config") return type_ != "DEEPSPEED";
    if (key.block == "fsdp_config") return type_ == "FSDP";
    return key.block != "parallelism_config" || type_ == "DEEPSPEED" || type_ == "FSDP";
  }

  void set_variables() {
    Environment& variables = launch_.variables;
    if (type_ == "DEEPSPEED") {
      find_deepspeed_file();
      variables["ACCELERATE_USE_DEEPSPEED"] = "true";
      variables["ACCELERATE_CONFIG_DS_FIELDS"] = keys_from_file();
      launch_.imports_from_here = true;
    }
    if (type_ == "FSDP") variables["ACCELERATE_USE_FSDP"] = "true";
    if (type_ == "MULTI_CPU" || (type_ == "NO" && is_on("use_cpu"))) variables["ACCELERATE_USE_CPU"] = "true";
    // Given a LOCAL_RANK, Accelerate wraps the model for data parallelism even in a single process.
    const bool is_alone =
        arguments_.text("nproc_per_node") == "1" && !has_any({"nnodes", "num_nodes", "hostfile", "agents"});
    if (is_alone && type_ != "DEEPSPEED" && type_ != "FSDP" && slurm_job(environment_).empty() &&
        !has_any({"virtual_local_rank", "pass_local_rank"}))
      variables["LOCAL_RANK"] = "";
    if (chooses_gpus())
      variables["CUDA_VISIBLE_DEVICES"] =
          fmt::to_string(fmt::join(config::split(text("gpu_ids"), "[], "), ","));
    for (const AccelerateKey& key : accelerate_keys()) {
      if (key.variable.empty()) continue;
      if (!applies(key)) {
        if (arguments_.accelerate.contains(key.name))
          arguments_.ignored.push_back(fmt::format("--{}, since distributed_type is {}", key.name, type_));
        continue;
      }
      const std::string value = values_.contains(key.name) ? text(key.name) : key.fallback;
      if (value.empty()) continue;
      variables[key.variable] = value;
      if (key.block == "parallelism_config") variables["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true";
    }
  }

  RunArguments& arguments_;
  const Environment& environment_;
  fs::path path_;
  std::map<std::string, std::string> file_;
  /// The flags' values, and otherwise the file's.
  std::map<std::string, std::string> values_;
  std::string type_;
  AccelerateLaunch launch_;
};

}  // namespace

AccelerateLaunch translate_accelerate(RunArguments& arguments, const Environment& environment) {
  if (!arguments.is_accelerate_line) return {};
  return AccelerateTranslator(arguments, environment).translate();
}

}  // namespace shardrun::launcher
