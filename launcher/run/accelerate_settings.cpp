#include "launcher/run/accelerate_settings.h"

#include <algorithm>
#include <cctype>
#include <optional>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "launcher/sites/numbers.h"
#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/keys.h"
#include "runtime/config/syntax.h"

namespace shardrun::launcher {
namespace {

/// A variable that ends in _ is followed by the key's name in capitals, and one that is just _ is that name.
const std::vector<AccelerateKey> kAccelerateRows = {
    {"distributed_type", "", "NO MULTI_CPU MULTI_GPU DEEPSPEED FSDP"},
    {"compute_environment", "", "LOCAL_MACHINE"},
    {"cpu use_cpu multi_gpu use_deepspeed use_fsdp use_parallelism_config same_network", "", "SWITCH"},
    {"num_processes num_machines", "", "COUNT -1"},
    {"machine_rank main_process_port", "", "COUNT"},
    {"main_process_ip rdzv_backend gpu_ids", "", ""},
    {"mixed_precision", "", "no fp16 bf16", "ACCELERATE_", "no"},
    {"fp16", "", "SWITCH"},
    {"debug", "", "SWITCH", "ACCELERATE_DEBUG_MODE"},
    {"enable_cpu_affinity", "", "SWITCH", "ACCELERATE_CPU_AFFINITY"},
    {"num_cpu_threads_per_process", "", "COUNT", "OMP_NUM_THREADS"},

    {"dynamo_backend", "dynamo_config", "", "ACCELERATE_"},
    {"dynamo_mode", "dynamo_config", "", "ACCELERATE_"},
    {"dynamo_use_fullgraph dynamo_use_dynamic dynamo_use_regional_compilation", "dynamo_config", "SWITCH",
     "ACCELERATE_"},

    {"deepspeed_config_file deepspeed_moe_layer_cls_names", "deepspeed_config", "", "ACCELERATE_"},
    {"zero_stage", "deepspeed_config", "0 1 2 3", "ACCELERATE_DEEPSPEED_"},
    {"gradient_accumulation_steps", "deepspeed_config", "COUNT auto", "ACCELERATE_"},
    {"gradient_clipping", "deepspeed_config", "NUMBER auto", "ACCELERATE_"},
    {"offload_optimizer_device offload_param_device", "deepspeed_config", "none cpu nvme",
     "ACCELERATE_DEEPSPEED_"},
    {"offload_optimizer_nvme_path offload_param_nvme_path", "deepspeed_config", "", "ACCELERATE_DEEPSPEED_"},
    {"zero3_init_flag", "deepspeed_config", "BOOLEAN", "ACCELERATE_DEEPSPEED_ZERO3_INIT"},
    {"zero3_save_16bit_model", "deepspeed_config", "BOOLEAN", "ACCELERATE_DEEPSPEED_"},
    {"deepspeed_hostfile deepspeed_inclusion_filter deepspeed_exclusion_filter deepspeed_multinode_launcher",
     "deepspeed_config", ""},

    {"fsdp_version", "fsdp_config", "1 2", "_", "1"},
    {"fsdp_sharding_strategy", "fsdp_config", "", "_", "FULL_SHARD"},
    {"fsdp_reshard_after_forward", "fsdp_config",
     "BOOLEAN full_shard shard_grad_op no_shard hybrid_shard hybrid_shard_zero2 COUNT", "_", "true"},
    {"fsdp_min_num_params", "fsdp_config", "COUNT", "_", "100000000"},
    {"fsdp_auto_wrap_policy fsdp_backward_prefetch fsdp_state_dict_type fsdp_ignored_modules", "fsdp_config",
     "", "_"},
    {"fsdp_backward_prefetch_policy", "fsdp_config", "", "FSDP_BACKWARD_PREFETCH"},
    {"fsdp_transformer_layer_cls_to_wrap", "fsdp_config", "", "FSDP_TRANSFORMER_CLS_TO_WRAP"},
    {"fsdp_offload_params fsdp_forward_prefetch fsdp_activation_checkpointing", "fsdp_config", "BOOLEAN", "_",
     "false"},
    {"fsdp_use_orig_params fsdp_cpu_ram_efficient_loading fsdp_sync_module_states", "fsdp_config", "BOOLEAN",
     "_", "true"},

    {"parallelism_config_dp_replicate_size parallelism_config_dp_shard_size parallelism_config_tp_size "
     "parallelism_config_cp_size parallelism_config_sp_size parallelism_config_sp_seq_length",
     "parallelism_config", "COUNT", "_"},
    {"parallelism_config_cp_backend parallelism_config_cp_comm_strategy parallelism_config_sp_backend "
     "parallelism_config_sp_attn_implementation",
     "parallelism_config", "", "_"},
    {"parallelism_config_sp_seq_length_is_variable", "parallelism_config", "BOOLEAN", "_"}};

std::optional<std::string> spelt_as(const std::string& allowed, const std::string& value) {
  if (allowed == "BOOLEAN" || allowed == "SWITCH") {
    const std::optional<bool> truth = config::parse_boolean(value);
    return truth ? std::optional(fmt::to_string(*truth)) : std::nullopt;
  }
  if (allowed == "COUNT") return parse_count(value) ? std::optional(value) : std::nullopt;
  if (allowed == "NUMBER") return config::parse_number(value) ? std::optional(value) : std::nullopt;
  return lower_case(allowed) == lower_case(value) ? std::optional(allowed) : std::nullopt;
}

std::string in_words(const std::string& allowed) {
  if (allowed == "BOOLEAN" || allowed == "SWITCH") return "true or false";
  if (allowed == "COUNT") return "a whole number";
  return allowed == "NUMBER" ? "a number" : allowed;
}

std::string text_of(const nlohmann::json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_array()) return value.dump();
  std::vector<std::string> items;
  for (const nlohmann::json& item : value) items.push_back(text_of(item));
  return fmt::to_string(fmt::join(items, ","));
}

class AccelerateFile {
 public:
  AccelerateFile(std::string name, std::vector<std::string>& ignored)
      : name_(std::move(name)), ignored_(ignored) {}

  void read_block(const std::string& block, const nlohmann::json& members) {
    if (!members.is_object())
      throw InputError("{} in {} must be a mapping, with its keys indented", block, name_);
    for (const auto& [name, value] : members.items()) {
      if (value.is_null() || value.empty()) continue;
      // Accelerate takes FSDP's keys with or without their prefix.
      const bool is_short = block == "fsdp_config" && !name.starts_with("fsdp");
      read_member(block, is_short ? "fsdp_" + name : name, value);
    }
  }

  std::map<std::string, std::string> values;

 private:
  void read_member(const std::string& block, const std::string& name, const nlohmann::json& value) {
    const AccelerateKey* key = find_accelerate_key(name);
    if (key != nullptr && block.empty() && !key->block.empty() && name != "dynamo_backend")
      throw InputError("{} in {} belongs under {}; indent it there", name, name_, key->block);
    if (key != nullptr) {
      const std::string text = text_of(value);
      // Accelerate writes "none" for a path or an address that was not chosen.
      if (text.empty() || (lower_case(text) == "none" && key->values.find("none") == std::string::npos))
        return;
      values[name] = checked_value(*key, text, fmt::format("{} in {}", name, name_));
    } else if (block.empty() && std::ranges::count(accelerate_keys(), name, &AccelerateKey::block) > 0) {
      read_block(name, value);
    } else if (name == "megatron_lm_config" || name == "fp8_config") {
      throw InputError("{} in {} is not supported; remove it, or use `accelerate launch`", name, name_);
    } else if (!block.empty() || config::key_table().find("accelerate_config." + name) == nullptr) {
      pass_over(block, name);
    }
  }

  /// Accelerate refuses an unknown key only at the top level, but a misspelt one is a mistake anywhere.
  void pass_over(const std::string& block, const std::string& name) {
    std::vector<std::string> known;
    for (const AccelerateKey& key : accelerate_keys())
      known.push_back(key.block == block ? key.name : key.block);
    std::erase(known, "");
    if (const std::optional<std::string> meant = close_match(name, known))
      throw InputError("unknown key {} in {}; did you mean {}?", name, name_, *meant);
    if (block.empty())
      throw InputError("unknown key {} in {}; the file must be one that `accelerate config` writes", name,
                       name_);
    ignored_.push_back(fmt::format("{} in {}", name, name_));
  }

  std::string name_;
  std::vector<std::string>& ignored_;
};

}  // namespace

const std::vector<AccelerateKey>& accelerate_keys() {
  static const std::vector<AccelerateKey> keys = [] {
    std::vector<AccelerateKey> all;
    for (const AccelerateKey& row : kAccelerateRows) {
      for (const std::string& name : config::split(row.name)) {
        AccelerateKey& key = all.emplace_back(row);
        key.name = name;
        if (!row.variable.ends_with('_')) continue;
        if (row.variable == "_") key.variable.clear();
        for (const char letter : name) key.variable += static_cast<char>(std::toupper(letter));
      }
    }
    return all;
  }();
  return keys;
}

const AccelerateKey* find_accelerate_key(const std::string& name) {
  const auto found = std::ranges::find(accelerate_keys(), name, &AccelerateKey::name);
  return found == accelerate_keys().end() ? nullptr : &*found;
}

std::string checked_value(const AccelerateKey& key, const std::string& value, std::string_view source) {
  if (key.values.empty()) return value;
  std::vector<std::string> expected;
  for (const std::string& allowed : config::split(key.values)) {
    if (const std::optional<std::string> spelt = spelt_as(allowed, value)) return *spelt;
    expected.push_back(in_words(allowed));
  }
  throw InputError("{} is '{}', but it must be {}{}", source, value, expected.size() > 1 ? "one of " : "",
                   fmt::join(expected, ", "));
}

std::map<std::string, std::string> read_accelerate_file(const std::filesystem::path& path,
                                                        std::vector<std::string>& ignored) {
  const std::string text = config::read_settings_file(path);
  const nlohmann::json document =
      path.extension() == ".json" ? config::parse_json(text, path) : config::parse_yaml(text, path);
  if (document.contains("zero_optimization")) {
    throw InputError(
        "{0} is a DeepSpeed file, not Accelerate's; give it as --use_deepspeed --deepspeed_config_file {0}",
        path.string());
  }
  AccelerateFile file(path, ignored);
  file.read_block("", document);
  if (!file.values.contains("distributed_type"))
    throw InputError("{} has no distributed_type; add one, such as MULTI_GPU, DEEPSPEED or FSDP",
                     path.string());
  return file.values;
}

}  // namespace shardrun::launcher
