#include <array>
#include <deque>
#include <stdexcept>

#include <fmt/args.h>
#include <fmt/ranges.h>

#include "runtime/base/error.h"
#include "runtime/config/hyperparameters.h"
#include "runtime/config/parts.h"

// The optimizers' keys follow from their files; see Note [An optimizer is one file].
namespace shardrun::config {
namespace {

using kernels::Hyperparameter;
using kernels::Optimizer;
using NameList = std::string_view kernels::Description::*;

const std::string kOptimArgs = "optim_args.";
const std::string kOptimizerParams = "deepspeed.optimizer.params.";

/// The job's own key for a hyperparameter, or "". `block` is one of the two above.
std::string job_key_of(const Optimizer& optimizer, std::string_view name, const std::string& block) {
  if (name == "lr") return "learning_rate";
  if (name == "weight_decay") return "weight_decay";
  if (name == "beta1" || name == "beta2") return fmt::format("adam_{}", name);
  // DeepSpeed's "auto" takes any eps from adam_epsilon, but the Trainer passes it on only beside the betas.
  const bool has_betas = std::ranges::count(optimizer.hyperparameters, "beta1", &Hyperparameter::name) > 0;
  return name == "eps" && (has_betas || block == kOptimizerParams) ? "adam_epsilon" : "";
}

bool may_be_set_in(const std::string& block, const Hyperparameter& one) {
  return one.scope == Hyperparameter::kEverywhere ||
         (one.scope == Hyperparameter::kDeepSpeedAndPython && block == kOptimizerParams);
}

std::string key_in(const std::string& block, std::string_view name) {
  return block + std::string(name == "beta1" ? "betas[0]" : name == "beta2" ? "betas[1]" : name);
}

std::string default_text(const Hyperparameter& one) {
  if (one.type == kernels::kChoice) return split(one.choices).at(static_cast<std::size_t>(one.fallback));
  return one.type == kernels::kSwitch ? fmt::to_string(one.fallback != 0) : fmt::to_string(one.fallback);
}

/// The key table holds only views of its texts.
std::string_view lasting(std::string text) {
  static std::deque<std::string> texts;
  return texts.emplace_back(std::move(text));
}

/// Adds a key for each hyperparameter that some optimizer takes from the block, which `t` has entered.
void add_hyperparameter_keys(KeyTable& t, const std::string& block) {
  struct Shared {
    Hyperparameter first;
    std::string meaning;
    std::vector<std::string> users;
  };
  std::map<std::string_view, Shared> keys;
  for (const Optimizer& optimizer : kernels::optimizers()) {
    if (block == kOptimizerParams && optimizer.deepspeed_types.empty()) continue;
    for (const Hyperparameter& one : optimizer.hyperparameters) {
      const std::string job_key = job_key_of(optimizer, one.name, block);
      const bool elsewhere = job_key.starts_with("adam_beta") || (!job_key.empty() && block == kOptimArgs);
      if (elsewhere || !may_be_set_in(block, one)) continue;
      const std::string meaning = job_key.empty() ? std::string(one.meaning) : "The job's " + job_key;
      Shared& key = keys.try_emplace(one.name, Shared{one, meaning}).first->second;
      if (one.type != key.first.type) {
        throw std::logic_error(fmt::format("{} and {} give {} different types; make them agree",
                                           key.users.front(), optimizer.name, one.name));
      }
      key.users.emplace_back(optimizer.name);
      if (one.fallback != key.first.fallback)
        key.users.back() += fmt::format(" (default {})", default_text(one));
    }
  }
  for (const auto& [name, key] : keys) {
    t.honoured(name, std::array{kNonNegative, kBeta, kBoolean, one_of(key.first.choices)}[key.first.type],
               lasting(default_text(key.first)),
               lasting(fmt::format("{}{}For {}", key.meaning, key.meaning.empty() ? "" : ". ",
                                   fmt::join(key.users, ", "))));
  }
  t.honoured("muon_lr", kNonNegative, "", "The peak rate of the matrices, in place of the job's. For Muon");
  t.honoured("adam_lr", kNonNegative, "", "The peak rate of all other parameters. For Muon");
}

/// One of the names in the optimizers' lists. `elsewhere` are those that other trainers have.
Type optimizer_choice(NameList list, std::string_view elsewhere) {
  std::vector<std::string> ours;
  for (const Optimizer& optimizer : kernels::optimizers()) {
    for (const std::string& name : split(optimizer.*list)) {
      if (std::ranges::count(ours, name) > 0) throw std::logic_error("two optimizers have the name " + name);
      ours.push_back(name);
    }
  }
  std::vector<std::string> refused = split(elsewhere);
  std::erase_if(refused, [&](const std::string& name) { return std::ranges::count(ours, name) > 0; });
  return one_of(lasting(fmt::to_string(fmt::join(ours, " "))),
                lasting(fmt::to_string(fmt::join(refused, " "))));
}

/// From a name that the key table has let through.
OptimizerKind kind_of(NameList list, const std::string& name) {
  const std::vector<Optimizer>& all = kernels::optimizers();
  const auto has_name = [&](const Optimizer& one) { return std::ranges::count(split(one.*list), name) > 0; };
  return static_cast<OptimizerKind>(std::ranges::find_if(all, has_name) - all.begin());
}

/// The key table has only the default of the first optimizer that takes the key.
double read_hyperparameter(Settings& settings, const std::string& key, const Hyperparameter& one) {
  if (settings.has(key) && one.type == kernels::kChoice) return settings.choice(key);
  if (settings.has(key)) return one.type == kernels::kSwitch ? settings.boolean(key) : settings.number(key);
  settings.derive(key, default_text(one), "default", Origin::kDefault);
  return one.fallback;
}

/// Muon's two rates are kept as multiples of the job's, which is the one that a schedule moves.
void read_muon_rates(Settings& settings, const std::string& block, OptimizerConfig& config) {
  for (const std::string name : {"muon_lr", "adam_lr"}) {
    if (!settings.has(block + name)) continue;
    if (config.learning_rate == 0)
      settings.refuse("{}, which follows the job's schedule, but {}", block + name, "learning_rate");
    config.set(name + "_factor", settings.number(block + name) / config.learning_rate);
  }
}

void read_hyperparameters(Settings& settings, const std::string& block, OptimizerConfig& config) {
  const Optimizer& optimizer = optimizer_of(config.kind);
  // A peak of "auto" asks for the job's rate, and so for the job's default.
  const bool jobs_rate = settings.is_auto("deepspeed.scheduler.params.warmup_max_lr");
  const bool own_rate = block == kOptimizerParams && !settings.has(block + "lr") &&
                        !settings.is_auto(block + "lr") && !settings.given("learning_rate") &&
                        !settings.has("deepspeed.scheduler.params.warmup_max_lr") && !jobs_rate;
  fmt::dynamic_format_arg_store<fmt::format_context> quotes;
  for (const Hyperparameter& one : optimizer.hyperparameters) {
    if (!may_be_set_in(block, one)) continue;
    const std::string key = key_in(block, one.name);
    const std::string job_key = job_key_of(optimizer, one.name, block);
    if (!job_key.empty() && block == kOptimizerParams) {
      settings.adopt(key, job_key, one.name == "lr" && jobs_rate ? "" : default_text(one));
    }
    config.set(one.name,
               job_key.empty() ? read_hyperparameter(settings, key, one) : settings.number(job_key));
    const std::string& source = job_key.empty() ? key : job_key;
    quotes.push_back(fmt::arg(std::string(one.name).c_str(),
                              settings.has(source) ? settings.quote(source)
                                                   : fmt::format("{} is {}", source, config.get(one.name))));
  }
  if (optimizer.method == kernels::Method::kOrthogonal) {
    // Only in a DeepSpeed file that names no rate does AdamW have a default of its own.
    if (!own_rate) config.set("adam_lr_factor", 1);
    read_muon_rates(settings, block, config);
  }
  const std::string_view conflict =
      optimizer.conflict != nullptr ? optimizer.conflict(values_of(config)) : "";
  if (!conflict.empty()) throw InputError("{}", fmt::vformat(conflict, quotes));
}

OptimizerConfig trainer_optimizer(Settings& settings) {
  const std::string name = settings.text("optim");
  OptimizerConfig optimizer = defaults_of(kind_of(&Optimizer::optim_names, name));
  read_hyperparameters(settings, kOptimArgs, optimizer);
  if (name == "adamw_hf") {
    settings.note(
        "adamw_hf runs as PyTorch's AdamW, which adds epsilon after the bias correction, not before");
  }
  settings.refuse_unread("optim_args", name);
  return optimizer;
}

OptimizerConfig deepspeed_optimizer(Settings& settings) {
  const std::string type_key = "deepspeed.optimizer.type";
  const std::string type = settings.text(type_key);
  OptimizerConfig optimizer = defaults_of(kind_of(&Optimizer::deepspeed_types, type));
  if (settings.has("optim") &&
      kind_of(&Optimizer::optim_names, settings.find("optim")->value) != optimizer.kind) {
    settings.refuse("{}, but {}; remove one", "optim", type_key);
  }
  settings.account_for("optim");
  // With these two switches DeepSpeed chooses among its own Adam and PyTorch's Adam and AdamW.
  if (optimizer.kind == OptimizerKind::kAdam) {
    optimizer.decoupled_decay = settings.boolean(kOptimizerParams + "adam_w_mode") || type == "AdamW";
    if (settings.boolean(kOptimizerParams + "torch_adam") && optimizer.decoupled_decay) {
      settings.adopt(kOptimizerParams + "weight_decay", "weight_decay", "0.01");
    }
  }
  read_hyperparameters(settings, kOptimizerParams, optimizer);
  settings.refuse_unread("deepspeed.optimizer.params", type);
  settings.refuse_unread("optim_args", "a job whose DeepSpeed configuration has an optimizer");
  return optimizer;
}

}  // namespace

void add_optimizer_keys(KeyTable& t) {
  t.honoured(
      "optim",
      optimizer_choice(
          &Optimizer::optim_names,
          "adafactor adamw_torch_4bit "
          "lion_8bit paged_lion_8bit ademamix ademamix_8bit paged_ademamix_32bit paged_ademamix_8bit rmsprop "
          "rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit galore_adamw galore_adamw_8bit galore_adafactor "
          "galore_adamw_layerwise galore_adamw_8bit_layerwise galore_adafactor_layerwise lomo adalomo "
          "grokadamw schedule_free_radam schedule_free_adamw schedule_free_sgd apollo_adamw "
          "apollo_adamw_layerwise stable_adamw"),
      "adamw_torch", "The optimizer", Rerun::kSkips);
  t.honoured("learning_rate", kNonNegative, "5e-05", "The learning rate, at the peak of its schedule");
  t.honoured("weight_decay", kNonNegative, "0",
             "The weight decay. Biases and norms are exempt, unless a DeepSpeed file has an optimizer");
  t.honoured("adam_beta1", kBeta, "0.9", "The first beta of AdamW, or of any other optimizer with betas");
  t.honoured("adam_beta2", kBeta, "0.999", "The second beta of such an optimizer");
  t.honoured("adam_epsilon", kNonNegative, "1e-08", "The eps of such an optimizer, if it has one");
  t.honoured("optim_args", kDocument, "", "More settings of the optimizer, as in momentum=0.9,nesterov=true");
  t.unsupported("adafactor", "false", "Choose an optimizer with optim");
  t.unsupported("optim_target_modules", "", "Choose an optimizer with optim");
  t.enter("optim_args");
  t.harmless("weight_decay", kNumber, "As in the Trainer, the job's weight_decay overrides it");
  t.unsupported("lr_decay", "0", "Use lr_scheduler_type");
  add_hyperparameter_keys(t, kOptimArgs);
  t.enter("");
}

void add_deepspeed_optimizer_keys(KeyTable& t) {
  t.enter("deepspeed.optimizer");
  t.honoured("type",
             optimizer_choice(
                 &Optimizer::deepspeed_types,
                 "OneBitAdam OneBitLamb ZeroOneAdam MuAdam MuAdamW MuSGD Adadelta Adafactor Adamax ASGD "
                 "LBFGS NAdam RAdam RMSprop Rprop SparseAdam"),
             "", "With an optimizer block, every parameter decays, biases and norms too");
  t.harmless("legacy_fusion", kBoolean, "Every optimizer is fused");
  t.enter("deepspeed.optimizer.params");
  t.honoured("betas", {.shape = Shape::kPair, .min = 0, .max = 1, .excludes_max = true}, "[0.9, 0.999]",
             "The job's adam_beta1 and adam_beta2");
  t.honoured("adam_w_mode", kBoolean, "true", "For Adam, false adds the decay to the gradient");
  t.honoured("torch_adam", kBoolean, "false",
             "Adam and AdamW take PyTorch's defaults, in which AdamW's weight_decay is 0.01");
  t.harmless("fused foreach capturable set_grad_none fp32_optimizer_states", kBoolean,
             "Every optimizer is fused, over fp32 state");
  t.unsupported("max_grad_norm", "0", "DeepSpeed refuses it too; use gradient_clipping at the top level");
  t.unsupported("amsgrad maximize differentiable lr_decay initial_accumulator_value", "false 0",
                "The optimizers have their plain form only");
  t.harmless("ns_method", kText, "Muon iterates as torch.optim.Muon does");
  t.alias("adamw_mode", "adam_w_mode");
  add_hyperparameter_keys(t, kOptimizerParams);
}

bool resolve_bf16_sums(Settings& settings, const Job& job) {
  const bool bf16 = job.engine.precision == Precision::kBf16;
  const std::string choice = settings.text("gradient_sums");
  if (choice == "bf16" && !bf16) settings.refuse("{}, which needs a job in bf16", "gradient_sums");
  if (choice != "auto") return choice == "bf16";
  return bf16 && optimizer_of(job.engine.optimizer.kind).method == kernels::Method::kQuantised &&
         job.batch.global <= job.batch.micro;
}

OptimizerConfig resolve_optimizer(Settings& settings) {
  if (has_deepspeed_block(settings, "optimizer", "AdamW")) return deepspeed_optimizer(settings);
  return trainer_optimizer(settings);
}

}  // namespace shardrun::config
