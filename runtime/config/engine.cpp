#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/config/parts.h"

namespace shardrun::config {
namespace {

const std::string kZero = "deepspeed.zero_optimization.";

/// The scripts compute in the type that they load the model in, unless the job says which to use or to avoid.
void follow_dtype(Settings& settings) {
  const std::string dtype = settings.has("dtype") ? settings.text("dtype") : "";
  if (dtype != "bfloat16" && dtype != "float16") return;
  for (const char* key : {"bf16", "fp16", "deepspeed.bf16.enabled", "deepspeed.fp16.enabled"}) {
    if (settings.is(key, "true")) return;
  }
  const std::string own = dtype == "bfloat16" ? "bf16" : "fp16";
  for (const std::string& key : {own, "deepspeed." + own + ".enabled"}) {
    if (!settings.has(key)) continue;
    settings.note("{}, which has no effect, because {}", settings.quote("dtype"), settings.quote(key));
    return;
  }
  settings.imply(own, "true", "dtype");
}

/// `name` is bf16 or fp16.
bool uses_16_bits(Settings& settings, const std::string& name) {
  const std::string for_evaluation = name + "_full_eval";
  if (is_set_to(settings, for_evaluation, true) && !settings.boolean(name)) {
    settings.note("{}, which has no effect: evaluation runs in the precision of training",
                  settings.quote(for_evaluation));
  }
  return settings.boolean(name);
}

Precision resolve_precision(Settings& settings) {
  const bool bf16 = uses_16_bits(settings, "bf16");
  const bool fp16 = uses_16_bits(settings, "fp16");
  if (bf16 && fp16) {
    throw InputError("{} and {} ask for both bf16 and fp16; turn one off", settings.find("bf16")->source,
                     settings.find("fp16")->source);
  }
  return bf16 ? Precision::kBf16 : fp16 ? Precision::kFp16 : Precision::kFp32;
}

LossScaleConfig resolve_loss_scale(Settings& settings) {
  // Without DeepSpeed the Trainer uses PyTorch's GradScaler, whose scale has no floor at 1.
  if (!settings.has("deepspeed")) return {.window = 2000, .hysteresis = 1, .min_scale = 0x1p-14};
  auto scale = read_fields<LossScaleConfig>(settings);
  scale.hysteresis = std::max(1, scale.hysteresis);
  if (scale.fixed_scale == 0 && scale.min_scale > std::ldexp(1.0, scale.initial_scale_power)) {
    throw InputError("{}, which is above the initial scale of 2^{}",
                     settings.quote("deepspeed.fp16.min_loss_scale"), scale.initial_scale_power);
  }
  return scale;
}

/// A file's path fits the machine that it was written on, so the job's overrides it.
std::string resolve_nvme_path(Settings& settings, const std::string& name) {
  if (settings.has("nvme_path")) return settings.text("nvme_path");
  if (settings.has(kZero + name + ".nvme_path")) return settings.text(kZero + name + ".nvme_path");
  settings.refuse("{}, but no folder is named for it; set nvme_path", name);
}

void drop_parameter_offload(Settings& settings, ZeroConfig& zero) {
  const Origin origin = settings.find("offload_param")->origin;
  if (origin == Origin::kFlag || origin == Origin::kJobFile) {
    settings.refuse("{}, which needs stage 3, but {}", "offload_param", "zero_stage");
  }
  settings.note("{}, which has no effect below stage 3", settings.quote("offload_param"));
  settings.derive("offload_param", "none", "the stage is below 3");
  zero.offload_param = Offload::kNone;
}

/// A literal, or what "auto" stands for once the model is known.
std::optional<std::int64_t> size_of(Settings& settings, const std::string& key,
                                    std::optional<std::int64_t> automatic) {
  if (!settings.is_auto(key) || !automatic) return settings.optional_integer(key);
  settings.derive(key, std::to_string(*automatic), "\"auto\", from the model's hidden size");
  return automatic;
}

void resolve_sizes(Settings& settings, const Facts& facts, ZeroConfig& zero) {
  std::optional<std::int64_t> bucket;
  std::optional<std::int64_t> prefetch;
  std::optional<std::int64_t> persistence;
  if (facts.hidden_size) {
    bucket = *facts.hidden_size * *facts.hidden_size;
    prefetch = *bucket * 9 / 10;
    persistence = *facts.hidden_size * 10;
  }
  zero.max_unit_numel = size_of(settings, kZero + "reduce_bucket_size", bucket).value_or(zero.max_unit_numel);
  for (const std::string& key :
       {kZero + "allgather_bucket_size", kZero + "sub_group_size", std::string("deepspeed.allgather_size")}) {
    zero.max_unit_numel = std::min(zero.max_unit_numel, settings.optional_integer(key).value_or(INT64_MAX));
  }
  if (zero.stage < 3) return;
  zero.prefetch_numel = size_of(settings, kZero + "stage3_prefetch_bucket_size", prefetch).value_or(-1);
  zero.max_live_numel = settings.optional_integer(kZero + "stage3_max_live_parameters").value_or(-1);
  const std::string threshold = kZero + "stage3_param_persistence_threshold";
  persistence = size_of(settings, threshold, persistence);
  zero.persistence_threshold = persistence ? *persistence : settings.integer(threshold);
  zero.max_persistent_numel =
      settings.optional_integer(kZero + "stage3_model_persistence_threshold").value_or(INT64_MAX);
}

ZeroConfig resolve_zero(Settings& settings, const Facts& facts) {
  auto zero = read_fields<ZeroConfig>(settings);
  if (zero.stage < 3 && zero.offload_param != Offload::kNone) drop_parameter_offload(settings, zero);
  if (zero.offload_optimizer == Offload::kNvme) {
    zero.optimizer_nvme_path = resolve_nvme_path(settings, "offload_optimizer");
  }
  if (zero.offload_param == Offload::kNvme) {
    zero.param_nvme_path = resolve_nvme_path(settings, "offload_param");
  }
  if (settings.has("deepspeed")) resolve_sizes(settings, facts, zero);
  return zero;
}

}  // namespace

void translate_deepspeed(Settings& settings) {
  follow_dtype(settings);
  for (const std::string name : {"bf16", "fp16"}) {
    if (is_set_to(settings, name + "_full_eval", true) && settings.is_auto("deepspeed." + name + ".enabled"))
      settings.suggest(name, "true", name + "_full_eval");
  }
  for (const auto& [name, old_name] :
       {std::pair("offload_optimizer", "cpu_offload"), std::pair("offload_param", "cpu_offload_param")}) {
    if (const Entry* old = settings.find(kZero + old_name))
      settings.imply(name, old->value == "true" ? "cpu" : "none", kZero + old_name);
  }
  if (!settings.has("deepspeed")) return;
  for (const Key& key : key_table().keys()) {
    if (key.job_key.empty() || !key.name.starts_with("deepspeed.")) continue;
    const bool own_default = key.fallback != key_table().find(key.job_key)->fallback;
    settings.adopt(key.name, key.job_key, own_default ? std::string(key.fallback) : "");
  }
}

EngineConfig resolve_engine(Settings& settings, const Facts& facts) {
  auto engine = read_fields<EngineConfig>(settings);
  engine.precision = resolve_precision(settings);
  engine.zero = resolve_zero(settings, facts);
  engine.optimizer = resolve_optimizer(settings);
  if (engine.precision == Precision::kFp16) engine.loss_scale = resolve_loss_scale(settings);
  return engine;
}

}  // namespace shardrun::config
