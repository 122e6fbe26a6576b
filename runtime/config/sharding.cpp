#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/parts.h"

namespace shardrun::config {
namespace {

/// Settings::imply for the job's own keys; Settings::suggest for an Accelerate file, which the job overrides.
using Assign = void (Settings::*)(const std::string&, const std::string&, const std::string&);

/// From a mode of FSDP or FairScale, FSDP's number for a strategy, or the value of reshard_after_forward.
std::optional<int> stage_of(const std::string& strategy) {
  for (const auto& [stage, names] :
       {std::pair(0, "no_shard 3"),
        std::pair(2, "shard_grad_op hybrid_shard_zero2 2 5 false simple zero_dp_2"),
        std::pair(3, "full_shard hybrid_shard 1 4 true zero_dp_3")}) {
    if (std::ranges::count(split(names), lower_case(strategy)) > 0) return stage;
  }
  return std::nullopt;
}

/// Hybrid sharding gives the same result as plain sharding, but takes other memory and traffic.
void note_hybrid(Settings& settings, const std::string& key, const std::string& strategy) {
  if (!lower_case(strategy).starts_with("hybrid") && strategy != "4" && strategy != "5") return;
  settings.note("{}, but hybrid sharding is ignored: the state is sharded over all ranks",
                settings.quote(key));
}

void offload_to_cpu(Settings& settings, Assign assign, const std::string& cause) {
  (settings.*assign)("offload_optimizer", "cpu", cause);
  if (settings.is("zero_stage", "3")) (settings.*assign)("offload_param", "cpu", cause);
}

/// `cause` is the key that turned FSDP on.
void translate_fsdp_block(Settings& settings, const std::string& block, Assign assign,
                          const std::string& cause) {
  const std::string strategy = block + ".sharding_strategy";
  const std::string reshard = block + ".reshard_after_forward";
  // Converted files keep a default strategy beside the newer key; the one that shards less was chosen.
  std::optional<std::pair<int, std::string>> least;
  for (const std::string& key : {strategy, reshard}) {
    if (!settings.has(key)) continue;
    note_hybrid(settings, key, settings.text(key));
    const std::pair choice(stage_of(settings.text(key)).value(), key);
    least = std::min(choice, least.value_or(choice));
  }
  if (least) (settings.*assign)("zero_stage", std::to_string(least->first), least->second);
  if (!settings.has("zero_stage")) settings.suggest("zero_stage", "3", cause);

  if (is_set_to(settings, block + ".offload_params", true))
    offload_to_cpu(settings, assign, block + ".offload_params");
  // The Trainer takes this key only beside a gradient_checkpointing that is false.
  if (is_set_to(settings, block + ".activation_checkpointing", true)) {
    settings.replace("gradient_checkpointing", "true", block + ".activation_checkpointing");
  }
}

/// `fsdp` and `sharded_ddp`: a mode, and perhaps "offload".
void translate_modes(Settings& settings, const std::string& key) {
  const std::vector<std::string> words = settings.list(key);
  if (words.empty()) return;
  std::optional<int> stage;
  for (const std::string& word : words) {
    if (word == "true" || !stage_of(word)) continue;
    if (stage && stage != stage_of(word)) {
      settings.refuse("{}, which are modes of different stages; keep one", key);
    }
    stage = stage_of(word);
    note_hybrid(settings, key, word);
  }
  if (key == "sharded_ddp") stage = stage.value_or(2);
  if (stage) settings.imply("zero_stage", std::to_string(*stage), key);
  if (key == "fsdp") translate_fsdp_block(settings, "fsdp_config", &Settings::imply, key);
  if (std::ranges::count(words, "offload") > 0) offload_to_cpu(settings, &Settings::imply, key);
}

void suggest_from(Settings& settings, const std::string& key, const std::string& cause) {
  if (const Entry* entry = settings.find(cause)) settings.suggest(key, entry->value, cause);
}

void translate_deepspeed_block(Settings& settings, const std::string& cause) {
  const std::string block = "accelerate_config.deepspeed_config.";
  settings.account_for(block + "deepspeed_config_file");
  for (const Key& key : key_table().keys()) {
    if (!key.job_key.empty() && key.name.starts_with(block)) suggest_from(settings, key.job_key, key.name);
  }
  for (const std::string offload : {"offload_optimizer", "offload_param"}) {
    suggest_from(settings, "deepspeed.zero_optimization." + offload + ".nvme_path",
                 block + offload + "_nvme_path");
  }
  if (settings.has("deepspeed")) return;
  settings.suggest("zero_stage", "2", cause);
  settings.suggest("deepspeed", "true", cause);
}

void translate_accelerate_precision(Settings& settings) {
  const std::string key = "accelerate_config.mixed_precision";
  settings.account_for(key);
  settings.account_for("accelerate_config.fp16");
  if (settings.is("fp16", "true") || settings.is("bf16", "true")) return;
  if (settings.has(key)) {
    if (!settings.is(key, "no")) settings.suggest(settings.find(key)->value, "true", key);
  } else if (settings.is("accelerate_config.fp16", "true")) {
    settings.suggest("fp16", "true", "accelerate_config.fp16");
  }
}

/// Returns the file's number of machines.
int translate_accelerate_machines(Settings& settings) {
  const std::string block = "accelerate_config.deepspeed_config.";
  suggest_from(settings, "include", block + "deepspeed_inclusion_filter");
  suggest_from(settings, "exclude", block + "deepspeed_exclusion_filter");
  const Entry* count = settings.find("accelerate_config.num_machines");
  const int machines = count == nullptr ? 1 : std::max(1, std::stoi(count->value));
  if (machines == 1) return 1;
  suggest_from(settings, "nnodes", "accelerate_config.num_machines");
  if (settings.is("nnodes", "1")) return machines;
  suggest_from(settings, "node_rank", "accelerate_config.machine_rank");
  if (!settings.has("rdzv_endpoint")) {
    suggest_from(settings, "master_addr", "accelerate_config.main_process_ip");
    suggest_from(settings, "master_port", "accelerate_config.main_process_port");
  }
  const std::string launcher = settings.text(block + "deepspeed_multinode_launcher");
  if (launcher != "standard" && launcher != "nossh")
    suggest_from(settings, "hostfile", block + "deepspeed_hostfile");
  return machines;
}

void translate_accelerate_processes(Settings& settings, const std::string& type_key) {
  const std::string type = settings.find(type_key)->value;
  const int machines = translate_accelerate_machines(settings);
  for (const char* key : {"num_machines", "num_processes", "gpu_ids"})
    settings.account_for(fmt::format("accelerate_config.{}", key));
  const Entry* count = settings.find("accelerate_config.num_processes");
  const Entry* ids = settings.find("accelerate_config.gpu_ids");
  if (count != nullptr && std::stoi(count->value) > 0) {
    settings.suggest("nproc_per_node", std::to_string(std::max(1, std::stoi(count->value) / machines)),
                     "accelerate_config.num_processes");
  } else if (type == "no") {
    settings.suggest("nproc_per_node", "1", type_key);
  } else if (ids != nullptr && ids->value != "all") {
    settings.suggest("nproc_per_node", std::to_string(split(ids->value, "\n[]").size()),
                     "accelerate_config.gpu_ids");
  }
  if (settings.has("device")) return;
  if (type == "MULTI_CPU") settings.suggest("use_cpu", "true", type_key);
  suggest_from(settings, "use_cpu", "accelerate_config.use_cpu");
}

void translate_accelerate(Settings& settings) {
  const std::string type_key = "accelerate_config.distributed_type";
  if (!settings.has(type_key)) {
    throw InputError("{} has no distributed_type; add one, such as MULTI_GPU, DEEPSPEED or FSDP",
                     settings.find("accelerate_config")->source);
  }
  const std::string type = settings.text(type_key);
  if (type == "DEEPSPEED") {
    translate_deepspeed_block(settings, type_key);
  } else if (type == "FSDP") {
    translate_fsdp_block(settings, "accelerate_config.fsdp_config", &Settings::suggest, type_key);
  } else if (!settings.has("deepspeed")) {
    settings.suggest("zero_stage", "0", type_key);
  }
  translate_accelerate_precision(settings);
  translate_accelerate_processes(settings, type_key);
}

/// The Trainer cannot tell an accumulation of 1 from its default, so that one gives way.
void translate_accumulation(Settings& settings) {
  const std::string cause = "accelerator_config.gradient_accumulation_kwargs.num_steps";
  const std::string key = "gradient_accumulation_steps";
  if (!settings.has(cause)) return;
  const Assign assign = settings.is(key, "1") ? &Settings::replace : &Settings::imply;
  (settings.*assign)(key, settings.find(cause)->value, cause);
}

}  // namespace

void translate_sharding(Settings& settings) {
  translate_accumulation(settings);
  translate_modes(settings, "fsdp");
  translate_modes(settings, "sharded_ddp");
  const bool uses_fsdp = settings.has("fsdp") && !settings.find("fsdp")->value.empty();
  if (settings.has("fsdp_config") && !uses_fsdp) {
    settings.note("fsdp_config has no effect without fsdp");
    settings.account_for("fsdp_config");
  }
  if (settings.has("accelerate_config")) translate_accelerate(settings);
}

}  // namespace shardrun::config
