// The keys of TRL's ModelConfig that describe an adapter.

#include "runtime/config/parts.h"

namespace shardrun::config {

void add_lora_keys(KeyTable& t) {
  constexpr Type kNames{Shape::kList};
  t.group("LoRA", Rerun::kCompares);
  t.honoured("use_peft", kBoolean, "false", "Freeze the model, and train and export a LoRA adapter");
  t.honoured("lora_r", {Shape::kInteger, 1, 1 << 20}, "16", "The adapter's rank", &LoraConfig::rank);
  t.honoured("lora_alpha", {.shape = Shape::kNumber, .min = 0, .max = kMaxCount, .excludes_min = true}, "32",
             "The adapter's output is multiplied by this over the rank", &LoraConfig::alpha);
  t.honoured("use_rslora", kBoolean, "false", "Divide lora_alpha by the rank's square root instead",
             &LoraConfig::rank_stabilized);
  t.honoured("lora_dropout", kBeta, "0.05", "Dropout on the adapter's input", &LoraConfig::dropout);
  t.honoured("lora_target_modules", kNames, "",
             "The ends of modules' names, one regular expression, or all-linear. The default is PEFT's",
             &LoraConfig::target_modules);
  t.honoured("lora_modules_to_save", kNames, "", "Modules that train whole, and are saved in the adapter",
             &LoraConfig::modules_to_save);
  t.harmless("lora_task_type", one_of("causal_lm seq_cls seq_2_seq_lm token_cls"),
             "The job's task decides the adapter's");
  t.unsupported("use_dora", "false", "The adapter is plain LoRA. For DoRA, use PEFT under `shardrun run`");
  t.unsupported("lora_target_parameters", "", "Adapters go on modules, which lora_target_modules names");
  t.unsupported(
      "load_in_4bit load_in_8bit", "false",
      "The frozen model is not quantised. To make it fit, use bf16, and zero_stage 3 or offload_param");
  t.harmless("bnb_4bit_quant_type bnb_4bit_quant_storage use_bnb_nested_quant", kAnything,
             "They matter only with load_in_4bit");
}

std::optional<LoraConfig> lora_of(Settings& settings) {
  if (!settings.boolean("use_peft")) return std::nullopt;
  return read_fields<LoraConfig>(settings);
}

}  // namespace shardrun::config
