#include "runtime/config/keys.h"

namespace shardrun::config {
namespace {

void add_step_keys(KeyTable& t) {
  t.honoured("per_device_train_batch_size", kPositiveCount, "8", "Rows in one forward pass of one rank");
  t.honoured("gradient_accumulation_steps", kPositiveCount, "1", "Forward passes of one rank in a step");
  t.honoured("global_batch_size", kPositiveCount, "",
             "Rows in a step, at any world size; accumulation follows from it");
  t.honoured("per_device_eval_batch_size", kPositiveCount, "8", "Rows in one forward pass of an evaluation");
  t.honoured("num_train_epochs", {.shape = Shape::kNumber, .min = 0, .max = kMaxCount, .excludes_min = true},
             "3", "Passes over the data");
  t.honoured("max_steps", {Shape::kInteger, -1, kMaxCount}, "-1",
             "If positive, the number of steps, in place of the epochs");
  t.honoured("bf16", kBoolean, "false", "Compute in bf16, over fp32 master weights");
  t.honoured("fp16", kBoolean, "false", "Compute in fp16 with loss scaling, over fp32 master weights");
  t.honoured("bf16_full_eval fp16_full_eval", kBoolean, "false",
             "Fills a DeepSpeed file's \"auto\". Evaluation runs in the precision of training");
  t.honoured("tf32", kBoolean, "false", "Multiply fp32 matrices in TF32, on a GPU of Ampere or later");
  t.honoured("full_determinism", kBoolean, "false",
             "On a GPU, use only kernels that repeat their results. CPU runs always do");
  t.honoured("max_grad_norm", kNonNegative, "1", "Clip the gradient to this norm; 0 turns clipping off");
  t.honoured("max_skipped_steps", kPositiveCount, "50", "This many non-finite steps in a row end the job");
  t.alias("per_gpu_train_batch_size", "per_device_train_batch_size");
  t.alias("per_gpu_eval_batch_size", "per_device_eval_batch_size");
  t.harmless("torch_compile use_liger_kernel jit_mode_eval use_ipex", kBoolean,
             "They choose among PyTorch's implementations");
  t.harmless(
      "torch_compile_backend torch_compile_mode torchdynamo half_precision_backend fp16_backend "
      "fp16_opt_level",
      kText, "They choose among PyTorch's implementations");
  t.harmless("liger_kernel_config torch_empty_cache_steps", kAnything,
             "They choose among PyTorch's implementations");
  t.unsupported("label_smoothing_factor neftune_noise_alpha", "0",
                "The loss is plain cross-entropy or squared error");
  t.unsupported("average_tokens_across_devices", "true",
                "A step's loss is always the mean over all ranks' tokens");
  t.unsupported("auto_find_batch_size", "false", "`shardrun plan` shows what fits");
  t.unsupported("past_index", "-1", "No state passes from one batch to the next");
}

void add_schedule_keys(KeyTable& t) {
  t.honoured(
      "lr_scheduler_type",
      one_of("linear cosine constant constant_with_warmup cosine_with_restarts cosine_with_min_lr polynomial "
             "inverse_sqrt",
             "reduce_lr_on_plateau greedy warmup_stable_decay cosine_warmup_with_min_lr"),
      "linear", "The schedule, unless a DeepSpeed file has a scheduler");
  t.honoured("warmup_steps", kSteps, "0", "Steps of warm-up; below 1, a fraction of all steps");
  t.honoured("warmup_ratio", kFraction, "0", "Warm-up as a fraction of all steps, if warmup_steps is 0");
  t.honoured("lr_scheduler_kwargs", kDocument, "", "More settings of the schedule");
  t.enter("lr_scheduler_kwargs");
  t.honoured("num_cycles", kNonNegative, "", "For the cosines: 0.5 by default, or 1 with restarts");
  t.honoured("min_lr min_lr_rate", kNonNegative, "", "For cosine_with_min_lr, which needs one of the two");
  t.honoured("lr_end", kNonNegative, "1e-07", "For polynomial");
  t.honoured("power", kNonNegative, "1", "For polynomial");
  t.honoured("timescale", kPositiveCount, "",
             "For inverse_sqrt: the warm-up steps by default, or 10000 without any");
  t.enter("");
}

void add_sharding_keys(KeyTable& t) {
  t.honoured("zero_stage", kStage, "2",
             "Shard the optimizer's state (1), the gradients too (2), and the parameters too (3)");
  t.honoured("offload_optimizer", kOffloadDevice, "none", "Where the optimizer's state is kept");
  t.honoured("offload_param", kOffloadDevice, "none", "Where the parameters are kept; stage 3 only");
  t.honoured("nvme_path", kPath, "",
             "The folder for nvme offload; it overrides those in a DeepSpeed or Accelerate file");
  t.honoured("deepspeed", kDocument, "", "A DeepSpeed configuration");
  t.honoured("accelerate_config", kDocument, "", "A YAML file from `accelerate config`");
  t.honoured(
      "fsdp",
      {.shape = Shape::kChoices,
       .choices = "full_shard shard_grad_op no_shard hybrid_shard hybrid_shard_zero2 offload auto_wrap"},
      "", "Chooses the matching stage and offload");
  t.honoured("fsdp_config", kDocument, "", "More settings for fsdp");
  t.honoured("sharded_ddp",
             {.shape = Shape::kChoices, .choices = "simple zero_dp_2 zero_dp_3 offload auto_wrap"}, "",
             "FairScale's modes: stage 2, 2 and 3");
  t.harmless("fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap", kAnything,
             "Sharding needs no wrapping");
  t.harmless("ddp_find_unused_parameters ddp_broadcast_buffers ddp_static_graph", kBoolean,
             "They tune PyTorch's DDP");
  t.harmless("ddp_bucket_cap_mb local_rank", kNumber, "They tune PyTorch's DDP");
  t.harmless("ddp_timeout", kNumber, "The key step_timeout says when a wait is a fault");
  t.harmless("ddp_backend xpu_backend", kText, "The key collectives chooses the transport");
  t.unsupported("parallelism_config mp_parameters tp_size", "0 1", "Training is data parallel only");
  add_fsdp_keys(t, "fsdp_config");
}

void add_accelerator_keys(KeyTable& t) {
  constexpr std::string_view kLoader = "They tune a Python data loader";
  t.honoured("accelerator_config", kDocument, "", "The Trainer's settings for Accelerate");
  t.unsupported("split_batches", "false", "Use global_batch_size");
  t.harmless("dispatch_batches", kBoolean, kLoader);
  t.enter("accelerator_config");
  t.harmless("dispatch_batches use_seedable_sampler non_blocking use_configured_state", kBoolean, kLoader);
  t.harmless("even_batches", kBoolean, "Ranks need no equal shares, so no row is repeated to fill a step");
  t.unsupported("split_batches", "false", "Use global_batch_size");
  t.enter("accelerator_config.gradient_accumulation_kwargs");
  t.honoured("num_steps", kPositiveCount, "",
             "The job's gradient_accumulation_steps, if that is absent or 1");
  t.harmless("adjust_scheduler sync_with_dataloader sync_each_batch", kBoolean,
             "As in the Trainer, the step decides when gradients are summed and when the schedule moves");
  t.enter("");
}

}  // namespace

void add_job_keys(KeyTable& table) {
  add_model_keys(table);
  add_data_keys(table);
  add_step_keys(table);
  add_optimizer_keys(table);
  add_schedule_keys(table);
  add_sharding_keys(table);
  add_accelerator_keys(table);
  add_launch_keys(table);
  add_output_keys(table);
}

}  // namespace shardrun::config
