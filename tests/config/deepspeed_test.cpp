#include "tests/config/fixture.h"

namespace shardrun::config {
namespace {

class DeepSpeed : public JobFixture {
 protected:
  DeepSpeed() { write_job("deepspeed: 'settings/ds.json'"); }

  /// Writes the file, and passes the flags on.
  std::string with(const std::string& members, const std::string& flags = "") {
    folder_.write("settings/ds.json", "{" + members + "}");
    return flags;
  }

  OptimizerConfig optimizer(const std::string& type, const std::string& params,
                            const std::string& flags = "") {
    return job(with("optimizer: {type: '" + type + "', params: {" + params + "}}", flags)).engine.optimizer;
  }

  std::pair<int, int> batch(const std::string& members, const std::string& flags = "") {
    const BatchConfig found = job(with(members, flags)).batch;
    return {found.micro, found.global};
  }
};

constexpr const char* kAllAuto = R"(
  train_batch_size: "auto", train_micro_batch_size_per_gpu: "auto", gradient_accumulation_steps: "auto"
  gradient_clipping: "auto", fp16: {enabled: "auto"}, bf16: {enabled: "auto"}, amp: {enabled: "auto", opt_level: "auto"}
  optimizer: {type: "AdamW", params: {lr: "auto", betas: "auto", eps: "auto", weight_decay: "auto"}}
  scheduler: {type: "WarmupDecayLR", params: {warmup_min_lr: "auto", warmup_max_lr: "auto",
                                              warmup_num_steps: "auto", total_num_steps: "auto"}}
  zero_optimization: {stage: 3, reduce_bucket_size: "auto", stage3_prefetch_bucket_size: "auto",
                      stage3_param_persistence_threshold: "auto", stage3_max_live_parameters: "auto"})";

TEST_F(DeepSpeed, AutoTakesTheJobsValues) {
  facts_ = {.world_size = 2, .hidden_size = 100, .total_steps = 50};
  const Job found = job(with(
      kAllAuto,
      "--bf16 --learning_rate 0.01 --adam_beta1 0.8 --adam_beta2 0.9 --adam_epsilon 1e-6 --weight_decay 0.1 "
      "--max_grad_norm 2 --warmup_ratio 0.1 --per_device_train_batch_size 3 --gradient_accumulation_steps "
      "5"));
  const auto& [precision, zero, adam, scale, clipping, skips] = found.engine;
  EXPECT_EQ(precision, Precision::kBf16);
  EXPECT_EQ(clipping, 2);
  EXPECT_EQ(found.batch.global, 30);
  EXPECT_EQ(std::tie(adam.learning_rate, adam.beta1, adam.beta2, adam.epsilon, adam.weight_decay),
            std::tuple(0.01, 0.8, 0.9, 1e-6, 0.1));
  EXPECT_EQ(
      std::tie(zero.max_unit_numel, zero.prefetch_numel, zero.persistence_threshold, zero.max_live_numel),
      std::tuple(10'000, 9000, 1000, -1));
  const auto schedule = std::get<WarmupSchedule>(found.schedule);
  EXPECT_EQ(std::tie(schedule.min_rate, schedule.max_rate, schedule.warmup.steps, schedule.total_steps),
            std::tuple(0, std::nullopt, 5, 50));
  EXPECT_TRUE(found.decay_all_parameters);
}

TEST_F(DeepSpeed, AutoTakesTheJobsDefaultsBeforeAnyFactIsKnown) {
  const Job found = job(with(kAllAuto));
  EXPECT_EQ(found.engine.precision, Precision::kFp32);
  EXPECT_EQ(found.engine.optimizer.learning_rate, 5e-5);
  EXPECT_EQ(job("--fp16_full_eval").engine.precision, Precision::kFp16);
  with("optimizer: {type: 'Adam'}, scheduler: {type: 'WarmupLR', params: {warmup_max_lr: 'auto'}}");
  EXPECT_EQ(job().engine.optimizer.learning_rate, 5e-5);
}

TEST_F(DeepSpeed, AnAbsentKeyTakesAGivenValueOrElseDeepSpeedsDefault) {
  EXPECT_EQ(job(with("")).engine.zero.stage, 0);
  EXPECT_EQ(job("--zero_stage 1").engine.zero.stage, 1);
  EXPECT_EQ(job("--max_grad_norm 3").engine.max_grad_norm, 3);
  EXPECT_EQ(job("--fp16").engine.loss_scale.hysteresis, 2);
  EXPECT_EQ(job("--fp16 --deepspeed=").engine.loss_scale.hysteresis, 1);
  EXPECT_FALSE(job().decay_all_parameters);
  EXPECT_EQ(optimizer("Adam", "").learning_rate, 1e-3);
  EXPECT_EQ(optimizer("Adam", "", "--learning_rate 0.5").learning_rate, 0.5);
  with("optimizer: {type: 'Adam', params: {lr: 0.1}}, scheduler: {type: 'WarmupDecayLR'}");
  EXPECT_EQ(std::get<WarmupSchedule>(job().schedule).max_rate, 1e-3);
  EXPECT_EQ(std::get<WarmupSchedule>(job().schedule).warmup.steps, 1000);
  EXPECT_EQ(std::get<WarmupSchedule>(job("--warmup_steps 7").schedule).warmup.steps, 7);
}

TEST_F(DeepSpeed, ALiteralConflictsOnlyWithADifferentGivenValue) {
  EXPECT_EQ(optimizer("Adam", "lr: 1e-4", "--learning_rate 0.0001").learning_rate, 1e-4);
  EXPECT_TRUE(
      refused("--learning_rate 0.5", {"--learning_rate is 0.5", "optimizer.params.lr in ds.json is 0.0001"}));
  EXPECT_TRUE(refused("--optim sgd", {"--optim is sgd", "Adam"}));
  EXPECT_TRUE(refused(with("fp16: {enabled: false}", "--fp16"), {"--fp16", "fp16.enabled"}));
  EXPECT_TRUE(refused(with("bf16: {enabled: true}", "--fp16"), {"--fp16", "bf16.enabled"}));
  EXPECT_TRUE(
      refused(with("zero_optimization: {stage: 3}", "--zero_stage 2"), {"--zero_stage", "stage in ds.json"}));
  with("scheduler: {type: 'WarmupLR', params: {warmup_max_lr: 0.1, warmup_num_steps: 5}}");
  EXPECT_TRUE(refused("--learning_rate 0.5", {"--learning_rate", "warmup_max_lr"}));
  EXPECT_TRUE(refused("--warmup_steps 6", {"--warmup_steps", "warmup_num_steps"}));
  EXPECT_TRUE(mentions(job("--lr_scheduler_type cosine").notes, {"cosine", "WarmupLR"}));
}

TEST_F(DeepSpeed, EachSettingKnowsWhereItCameFrom) {
  const Job found = job(with("gradient_clipping: 0.5, bf16: {enabled: 'auto'}", "--seed 1"));
  EXPECT_EQ(setting(found, "max_grad_norm").value, "0.5");
  EXPECT_EQ(setting(found, "max_grad_norm").source, "gradient_clipping in ds.json");
  const std::vector<std::pair<std::string, Origin>> origins = {{"max_grad_norm", Origin::kDeepSpeedFile},
                                                               {"bf16", Origin::kAuto},
                                                               {"seed", Origin::kFlag},
                                                               {"train_file", Origin::kJobFile},
                                                               {"global_batch_size", Origin::kDerived}};
  for (const auto& [key, origin] : origins) EXPECT_EQ(setting(found, key).origin, origin) << key;
  EXPECT_EQ(setting(found, "learning_rate").source, "default");
}

TEST_F(DeepSpeed, TheBatchTriadIsCompleted) {
  EXPECT_EQ(batch("train_batch_size: 64"), std::pair(32, 64));
  EXPECT_EQ(batch("train_batch_size: 64", "--per_device_train_batch_size 4"), std::pair(4, 64));
  EXPECT_EQ(batch("train_batch_size: 64, gradient_accumulation_steps: 8"), std::pair(4, 64));
  EXPECT_EQ(batch("train_batch_size: 64, train_micro_batch_size_per_gpu: 'auto'"), std::pair(8, 64));
  EXPECT_EQ(batch("train_batch_size: 12, train_micro_batch_size_per_gpu: 'auto'"), std::pair(6, 12));
  EXPECT_EQ(batch("train_micro_batch_size_per_gpu: 3"), std::pair(3, 6));
  EXPECT_EQ(batch("gradient_accumulation_steps: 3"), std::pair(8, 48));
  EXPECT_EQ(batch("train_batch_size: 7", "--global_batch_size 7").second, 7);
  EXPECT_TRUE(refused("", {"train_batch_size in ds.json is 7", "2 ranks"}));
  EXPECT_TRUE(
      refused(with("train_batch_size: 12, train_micro_batch_size_per_gpu: 4"), {"12", "multiple", "4"}));
}

TEST_F(DeepSpeed, ACheckpointExcusesATriadThatTheWorldSizeBroke) {
  with("train_batch_size: 16, train_micro_batch_size_per_gpu: 4, gradient_accumulation_steps: 2");
  facts_.world_size = 3;
  EXPECT_TRUE(refused("", {"16", "3 ranks x 4", "x 2"}));
  folder_.write("out/checkpoint-5/manifest.json", "");
  EXPECT_EQ(job().batch.global, 16);
  facts_.total_steps = 10;
  EXPECT_TRUE(refused("", {"3 ranks"}));
  facts_.resumed_global_batch = 16;
  EXPECT_EQ(job().batch.global, 16);
  EXPECT_EQ(job().batch.micro, 4);
  EXPECT_TRUE(mentions(job().notes, {"keeping the run's global batch", "16"}));
}

TEST_F(DeepSpeed, OptimizersHaveDeepSpeedsSettings) {
  EXPECT_TRUE(optimizer("adam", "").decoupled_decay);
  EXPECT_FALSE(optimizer("Adam", "adam_w_mode: false").decoupled_decay);
  EXPECT_TRUE(optimizer("AdamW", "adam_w_mode: false").decoupled_decay);
  EXPECT_EQ(optimizer("AdamW", "").weight_decay, 0);
  EXPECT_EQ(optimizer("AdamW", "torch_adam: true").weight_decay, 0.01);
  EXPECT_EQ(optimizer("Adam", "torch_adam: true, adam_w_mode: false").weight_decay, 0);
  EXPECT_EQ(optimizer("Lion", "betas: [0.5, 0.6]").beta2, 0.6);
  EXPECT_EQ(optimizer("Adagrad", "").learning_rate, 0.01);
  EXPECT_EQ(optimizer("Adagrad", "").epsilon, 1e-10);
  EXPECT_EQ(optimizer("SGD", "momentum: 0.9, dampening: 0.1").dampening, 0.1);
  const OptimizerConfig lamb =
      optimizer("LAMB", "max_coeff: 0.3, bias_correction: false, eps_inside_sqrt: true");
  EXPECT_EQ(std::tie(lamb.kind, lamb.max_trust_ratio, lamb.bias_correction, lamb.epsilon_inside_sqrt),
            std::tuple(OptimizerKind::kLamb, 0.3, false, true));
  EXPECT_TRUE(refused(with("optimizer: {type: 'Adam', params: {momentum: 0.9}}"), {"momentum", "Adam"}));
  EXPECT_TRUE(refused(with("optimizer: {type: 'Adam', params: {betas: [0.9]}}"), {"betas", "two numbers"}));
  EXPECT_TRUE(refused(with("optimizer: {params: {lr: 1}}"), {"no type"}));
}

TEST_F(DeepSpeed, TheLossScalerIsRead) {
  const LossScaleConfig scale =
      job(with("fp16: {enabled: 'true', initial_scale_power: '12', loss_scale_window: 5e2, hysteresis: 3, "
               "consecutive_hysteresis: true, min_loss_scale: 4}"))
          .engine.loss_scale;
  EXPECT_EQ(std::tie(scale.initial_scale_power, scale.window, scale.hysteresis, scale.consecutive_hysteresis,
                     scale.min_scale),
            std::tuple(12, 500, 3, true, 4));
  EXPECT_EQ(job(with("fp16: {enabled: true, loss_scale: 128}")).engine.loss_scale.fixed_scale, 128);
}

TEST_F(DeepSpeed, OldSpellingsAndSizesAreRead) {
  const EngineConfig old =
      job(with("zero_optimization: true, allgather_size: 1e3, bfloat16: {enabled: true}")).engine;
  EXPECT_EQ(std::tie(old.zero.stage, old.zero.max_unit_numel, old.precision),
            std::tuple(1, 1000, Precision::kBf16));
  const ZeroConfig zero =
      job(with(
              "zero_optimization: {stage: 3, cpu_offload: true, cpu_offload_params: true, sub_group_size: 0, "
              "max_live_parameters: 1e30, stage3_model_persistence_threshold: 9223372036854775807}"))
          .engine.zero;
  EXPECT_EQ(std::tie(zero.offload_optimizer, zero.offload_param), std::tuple(Offload::kCpu, Offload::kCpu));
  EXPECT_EQ(std::tie(zero.max_unit_numel, zero.prefetch_numel, zero.persistence_threshold),
            std::tuple(0, -1, 100'000));
  EXPECT_EQ(std::tie(zero.max_live_numel, zero.max_persistent_numel), std::tuple(INT64_MAX, INT64_MAX));
  EXPECT_TRUE(refused(with("zero_optimization: {max_live_parameters: 1, stage3_max_live_parameters: 2}"),
                      {"keep one"}));
  EXPECT_TRUE(refused(with("zero_optimization: {cpu_offload: false, offload_optimizer: {device: 'cpu'}}"),
                      {"cpu_offload", "device"}));
}

TEST_F(DeepSpeed, TheJobMayMoveTheNvmeFolder) {
  with(
      "zero_optimization: {stage: 2, offload_optimizer: {device: 'nvme', nvme_path: 'swap'}, offload_param: "
      "{device: 'nvme'}}");
  EXPECT_EQ(job().engine.zero.optimizer_nvme_path, path("settings/swap"));
  EXPECT_EQ(job("--nvme_path /scratch").engine.zero.optimizer_nvme_path, "/scratch");
  EXPECT_EQ(job().engine.zero.offload_param, Offload::kNone);
  EXPECT_TRUE(mentions(job().notes, {"offload_param", "below stage 3"}));
}

TEST_F(DeepSpeed, TheTensorBoardBlockNamesAFolderOnlyIfItIsEnabled) {
  EXPECT_EQ(job(with("tensorboard: {enabled: true, output_path: '/a', job_name: 'b'}")).tensorboard_dir,
            "/a/b");
  EXPECT_EQ(job(with("tensorboard: {enabled: true, output_path: ''}")).tensorboard_dir,
            std::filesystem::absolute("runs/DeepSpeedJobName"));
  const Job disabled = job(with("tensorboard: {enabled: false, output_path: '/a'}"));
  EXPECT_EQ(disabled.tensorboard_dir, "");
  EXPECT_FALSE(mentions(disabled.notes, {"tensorboard"}));
}

TEST_F(DeepSpeed, StepsPerPrintSpacesTheConsolesLinesButNotTheEvaluations) {
  EXPECT_EQ(job(with("steps_per_print: 7")).logging_steps, 7);
  EXPECT_EQ(job().eval_steps, 500);
  EXPECT_EQ(job(with("steps_per_print: 7", "--logging_steps 3")).logging_steps, 3);
  EXPECT_EQ(job(with("steps_per_print: Infinity")).logging_steps, 500);
}

TEST_F(DeepSpeed, AnUnknownKeyAtAnyDepthIsAnError) {
  EXPECT_TRUE(refused(with("zero_optimisation: {stage: 3}"),
                      {"zero_optimisation in ds.json", "is zero_optimization"}));
  EXPECT_TRUE(refused(with("zero_optimization: {offload_param: {devise: 'cpu'}}"),
                      {"devise", "offload_param.device"}));
  EXPECT_TRUE(refused(with("tensorboard: {enable: true}"), {"tensorboard.enabled"}));
  EXPECT_TRUE(refused(with("stage: 3"), {"zero_optimization.stage"}));
  EXPECT_TRUE(refused(with("'fp16.enabled': true"), {"nested"}));
  EXPECT_TRUE(refused(with("scheduler: {type: 'WarmupLR', params: {total_num_steps: 9}}"),
                      {"total_num_steps", "WarmupLR"}));
}

TEST_F(DeepSpeed, WhatChangesTheMathematicsIsRefusedUnlessItIsOff) {
  EXPECT_TRUE(
      job(with("elasticity: {enabled: false, max_gpus: 8}, pipeline: {}, tensor_parallel: {autotp_size: 1}, "
               "compression_training: {row_pruning: {shared_parameters: {enabled: false}, different_groups: "
               "{a: {b: 2}}}}"))
          .notes.empty());
  for (const std::string member :
       {"curriculum_learning: {enabled: true}", "amp: {enabeld: true}", "gradient_allreduce_op: 'sum'",
        "compression_training: {row_pruning: {shared_parameters: {enabled: true}}}",
        "tensor_parallel: {autotp_size: 4}", "sparse_attention: {mode: 'fixed'}"}) {
    EXPECT_TRUE(refused(with(member), {split(member, ":")[0], "not supported"}));
  }
  EXPECT_TRUE(refused(with("zero_optimization: {zero_quantized_weights: true}"), {"zero_quantized_weights"}));
  EXPECT_TRUE(refused(with("optimizer: {params: {freeze_step: 1}, type: 'ZeroOneAdam'}"),
                      {"ZeroOneAdam", "not supported"}));
}

TEST_F(DeepSpeed, MayBeAnObjectOrText) {
  write_job("deepspeed: {zero_optimization: {stage: 1}, gradient_clipping: 'auto'}");
  EXPECT_EQ(job().engine.zero.stage, 1);
  EXPECT_EQ(job(R"(--deepspeed {"zero_optimization":{"stage":3}})").engine.zero.stage, 3);
}

TEST_F(DeepSpeed, IsUsableWithoutAJob) {
  const DeepSpeedConfig alone =
      resolve_deepspeed("{train_batch_size: 12, optimizer: {type: 'Lion'}}", {.world_size = 3});
  EXPECT_EQ(alone.batch.micro, 4);
  EXPECT_EQ(alone.engine.optimizer.kind, OptimizerKind::kLion);
  EXPECT_EQ(std::get<TrainerSchedule>(alone.schedule).decay, Decay::kNone);
  EXPECT_THROW(resolve_deepspeed("{scheduler: {type: 'WarmupDecayLR'}}", {}), InputError);
}

}  // namespace
}  // namespace shardrun::config
