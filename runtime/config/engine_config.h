#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

namespace shardrun::config {

enum class Precision { kFp32, kBf16, kFp16 };
enum class Offload { kNone, kCpu, kNvme };

struct ZeroConfig {
  int stage = 2;
  /// An upper bound on a unit, the grain of both gathers and reductions. 0 gives each parameter its own.
  std::int64_t max_unit_numel = 500'000'000;
  /// Stage 3: how far to gather ahead, and how much may be resident. Negative: a few units.
  std::int64_t prefetch_numel = -1;
  std::int64_t max_live_numel = -1;
  /// Stage 3: parameters of fewer elements than this stay resident, up to `max_persistent_numel` in all.
  std::int64_t persistence_threshold = 0;
  std::int64_t max_persistent_numel = INT64_MAX;
  Offload offload_optimizer = Offload::kNone;
  /// Stage 3 only.
  Offload offload_param = Offload::kNone;
  std::string optimizer_nvme_path;
  std::string param_nvme_path;
  /// From stage 2, gradient sums that are not offloaded are rounded to bf16 after each addition.
  bool bf16_sums = false;
};

/// Any other optimizer in kernels/optimizers has a value after these, which a configuration's optimizer
/// block gives.
enum class OptimizerKind { kAdam, kLamb, kLion, kAdagrad, kSgd };

struct OptimizerConfig {
  OptimizerKind kind = OptimizerKind::kAdam;
  double learning_rate = 5e-5;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  /// Adam: true is AdamW; false adds the decay to the gradient.
  bool decoupled_decay = true;
  /// Adam and Lamb.
  bool bias_correction = true;
  /// Lamb.
  double min_trust_ratio = 0.01;
  double max_trust_ratio = 10;
  bool epsilon_inside_sqrt = false;
  /// SGD.
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  /// The hyperparameters that have no member above. Reach them through get() and set().
  std::array<std::optional<double>, 16> others{};

  /// Any hyperparameter of this kind, by torch.optim's name for it, such as "lr". A switch is 0 or 1. Both
  /// throw std::invalid_argument for another name.
  double get(std::string_view name) const;
  void set(std::string_view name, double value);
  std::map<std::string, std::variant<bool, double>> hyperparameters() const;
};

/// The classes of torch.optim whose formula the engine has, by name.
std::map<std::string, OptimizerConfig> torch_optimizers();

/// Used in fp16 only.
struct LossScaleConfig {
  /// Positive: a fixed scale.
  double fixed_scale = 0;
  int initial_scale_power = 16;
  std::int64_t window = 1000;
  int hysteresis = 2;
  bool consecutive_hysteresis = false;
  double min_scale = 1;
};

/// All that the engine needs to know, whichever files and flags it came from.
struct EngineConfig {
  Precision precision = Precision::kFp32;
  ZeroConfig zero;
  OptimizerConfig optimizer;
  LossScaleConfig loss_scale;
  /// 0 turns clipping off.
  double max_grad_norm = 1;
  /// This many skipped steps in a row end the job.
  std::int64_t max_skipped_steps = 50;
};

}  // namespace shardrun::config
