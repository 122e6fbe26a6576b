#include "runtime/config/keys.h"

namespace shardrun::config {
namespace {

constexpr std::string_view kTuning = "They tune DeepSpeed's own buffers and transfers";
constexpr std::string_view kReporting = "They change what DeepSpeed reports";
constexpr std::string_view kFp32State = "Master weights and optimizer state are always fp32";
constexpr std::string_view kFp32Sums = "Gradients are always summed in fp32";
constexpr std::string_view kCheckpoints =
    "Checkpoints have one format, and the exported model is always whole";

void add_top_level_keys(KeyTable& t) {
  t.enter("deepspeed");
  t.honoured("allgather_size", kSize, "", "The old place of zero_optimization.allgather_bucket_size");
  t.harmless("wall_clock_breakdown dump_state memory_breakdown log_level", kAnything, kReporting);
  t.harmless(
      "communication_data_type seq_parallel_communication_data_type fp32_allreduce prescale_gradients "
      "gradient_predivide_factor sparse_gradients",
      kAnything, kFp32Sums);
  t.harmless("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", kBoolean,
             "Every optimizer works at every stage, with and without offload");
  t.harmless("disable_allgather graph_harvesting use_data_before_expert_parallelism vocabulary_size",
             kAnything, kTuning);
  t.harmless("cuda_visible_devices", kAnything, "DeepSpeed ignores it too; set CUDA_VISIBLE_DEVICES");
  t.unsupported("gradient_allreduce_op", "mean", "Gradients are averaged over the ranks");
  t.unsupported("managed_gradient_accumulation", "true", "A step always takes train_batch_size rows");
  t.unsupported("amp torch_autocast", "", "Use the bf16 or fp16 block");
  t.unsupported("pipeline tensor_parallel expert_parallel sequence_parallel_size data_parallel_size", "0 1",
                "Training is data parallel only");
  t.unsupported("elasticity autotuning", "", "Use global_batch_size, which holds at any world size");
  t.unsupported(
      "compression_training quantize_training weight_quantization eigenvalue curriculum_learning "
      "data_efficiency progressive_layer_drop sparse_attention hybrid_engine",
      "", "It would change the model or its data");
  t.unsupported("nebula datastates", "", kCheckpoints);
}

void add_precision_keys(KeyTable& t) {
  t.enter("deepspeed.fp16");
  t.honoured("loss_scale", {Shape::kNumber, 0, 1e37}, "0", "A fixed loss scale. With 0, the scale is dynamic",
             &LossScaleConfig::fixed_scale);
  t.honoured("initial_scale_power", {Shape::kInteger, 0, 126}, "16",
             "The dynamic scale starts at 2 to this power", &LossScaleConfig::initial_scale_power);
  t.honoured("loss_scale_window", kPositiveCount, "1000",
             "The scale doubles after this many steps without an overflow", &LossScaleConfig::window);
  t.honoured("hysteresis", kCount, "2", "This many overflows halve the scale", &LossScaleConfig::hysteresis);
  t.honoured("consecutive_hysteresis", kBoolean, "false", "Count only overflows in a row",
             &LossScaleConfig::consecutive_hysteresis);
  t.honoured("min_loss_scale", kNonNegative, "1", "An overflow at this scale ends the job",
             &LossScaleConfig::min_scale);
  t.harmless("auto_cast", kBoolean, "Floating-point inputs always take the compute type");
  t.harmless("opt_level fp16_opt_level", kText, "They belong to Apex");
  t.unsupported("fp16_master_weights_and_grads", "false", kFp32State);
  t.enter("deepspeed.bf16");
  t.harmless("check_grad_overflow check_overflow", kBoolean, "A non-finite step is always skipped");
  t.harmless("immediate_grad_update", kBoolean, kFp32Sums);
  t.harmless(
      "auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis "
      "min_loss_scale",
      kAnything, "bf16 has no loss scale");
  t.unsupported("bf16_master_weights_and_grads bf16_optimizer_states", "false", kFp32State);
  t.enter("deepspeed.data_types");
  t.harmless("grad_accum_dtype", kText, kFp32Sums);
  t.unsupported("param_dtype buffer_dtype", "", "Use the bf16 or fp16 block");
  t.enter("deepspeed");
  t.alias("bfloat16", "bf16");
}

void add_zero_keys(KeyTable& t) {
  t.enter("deepspeed.zero_optimization");
  t.honoured("reduce_bucket_size", kSize, "500000000",
             "The most elements that move at once. \"auto\" is H², where H is the hidden size");
  t.honoured("allgather_bucket_size sub_group_size", kSize, "",
             "More limits on the elements that move at once. With 0, each parameter moves alone");
  t.honoured("stage3_prefetch_bucket_size", kSize, "",
             "The elements gathered ahead of their use: a few units by default. \"auto\" is 0.9 H²");
  t.honoured("stage3_max_live_parameters", kSize, "",
             "The most elements that are gathered at one time: a few units by default");
  t.honoured("stage3_param_persistence_threshold", kSize, "100000",
             "Parameters smaller than this stay gathered. \"auto\" is 10 H");
  t.honoured("stage3_model_persistence_threshold", kSize, "", "The most elements that stay gathered in all");
  t.honoured("cpu_offload", kBoolean, "", "The old form of offload_optimizer.device cpu");
  t.honoured("cpu_offload_param", kBoolean, "", "The old form of offload_param.device cpu");
  t.harmless(
      "overlap_comm contiguous_gradients reduce_scatter allgather_partitions use_multi_rank_bucket_allreduce "
      "round_robin_gradients ignore_unused_parameters memory_efficient_linear cpu_offload_use_pin_memory "
      "mics_hierarchical_params_gather override_module_apply stage3_use_all_reduce_for_fetch_params "
      "stage3_allgather_sequential save_muon_momentum_buffer_in_memory",
      kBoolean, kTuning);
  t.harmless("stage3_max_reuse_distance stage3_module_granularity_threshold", kNumber, kTuning);
  t.harmless("zero_hpz_partition_size mics_shard_size", kNumber, "The state is sharded over all ranks");
  t.harmless(
      "stage3_gather_16bit_weights_on_model_save load_from_fp32_weights elastic_checkpoint "
      "pipeline_loading_checkpoint",
      kBoolean, kCheckpoints);
  t.harmless("log_trace_cache_warnings enable_sanity_checks", kBoolean, kReporting);
  t.unsupported(
      "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param",
      "false", "Nothing is quantised");
  t.unsupported("zenflow", "", "Every parameter is updated in every step");
  t.unsupported("legacy_stage1", "false", "DeepSpeed refuses it too");
  for (const std::string& name : split(
           "prefetch_bucket_size max_live_parameters param_persistence_threshold model_persistence_threshold "
           "max_reuse_distance gather_16bit_weights_on_model_save module_granularity_threshold "
           "use_all_reduce_for_fetch_params allgather_sequential")) {
    t.alias(name, "stage3_" + name);
  }
  t.alias("stage3_gather_fp16_weights_on_model_save", "stage3_gather_16bit_weights_on_model_save");
  t.alias("cpu_offload_params", "cpu_offload_param");
  t.enter("deepspeed.zero_optimization.offload_optimizer");
  t.honoured("nvme_path", kPath, "", "The folder for nvme, unless the job has an nvme_path");
  t.harmless(
      "pin_memory buffer_count pipeline pipeline_read pipeline_write fast_init super_offload "
      "cpuadam_cores_perc",
      kAnything, kTuning);
  t.harmless("ratio", kFraction, "All of the state is offloaded");
  t.enter("deepspeed.zero_optimization.offload_param");
  t.honoured("nvme_path", kPath, "", "The folder for nvme, unless the job has an nvme_path");
  t.harmless("pin_memory buffer_count buffer_size max_in_cpu", kAnything, kTuning);
  t.enter("deepspeed.zero_optimization.leaf_module");
  t.harmless("classes names name_suffixes", kAnything, "Stage 3 follows operators, not modules");
}

void add_scheduler_keys(KeyTable& t) {
  t.enter("deepspeed.scheduler");
  t.honoured("type",
             one_of("WarmupLR WarmupDecayLR WarmupCosineLR LRRangeTest OneCycle",
                    "StepLR MultiStepLR ConstantLR LinearLR ExponentialLR PolynomialLR CosineAnnealingLR "
                    "CosineAnnealingWarmRestarts CyclicLR OneCycleLR ReduceLROnPlateau"),
             "", "Takes the place of the job's lr_scheduler_type");
  t.enter("deepspeed.scheduler.params");
  t.honoured("warmup_num_steps", kCount, "1000", "The job's warmup_steps. Fewer than 2 count as 2");
  t.honoured("warmup_type", one_of("log linear"), "log", "The shape of the warm-up");
  t.honoured("warmup_min_lr", kNonNegative, "0", "The first rate of WarmupLR and WarmupDecayLR");
  t.honoured(
      "warmup_max_lr", kNonNegative, "",
      "The job's learning_rate. By default each group's own for WarmupLR, and 0.001 for WarmupDecayLR");
  t.honoured("total_num_steps", kPositiveCount, "", "The length of the schedule, by default the job's steps");
  t.honoured("warmup_min_ratio", kNonNegative, "0", "WarmupCosineLR's first rate, as a share of the peak");
  t.honoured("cos_min_ratio", kNonNegative, "0.0001", "WarmupCosineLR's last rate, as a share of the peak");
  t.unsupported("last_batch_iteration", "-1", "A checkpoint holds the schedule's position");

  using Range = RangeTestSchedule;
  t.group("LRRangeTest", Rerun::kCompares);
  t.honoured("lr_range_test_min_lr", kNonNegative, "0.001", "The first rate", &Range::min_rate);
  t.honoured("lr_range_test_step_size", kPositiveCount, "2000", "Steps in an interval", &Range::step_size);
  t.honoured("lr_range_test_step_rate", kNonNegative, "1", "The growth in an interval", &Range::step_rate);
  t.honoured("lr_range_test_staircase", kBoolean, "false", "Grow only between intervals", &Range::staircase);

  using Cycle = OneCycleSchedule;
  t.group("OneCycle", Rerun::kCompares);
  t.honoured("cycle_min_lr", kNonNegative, "", "The lowest rate, which must be given", &Cycle::min_rate);
  t.honoured("cycle_max_lr", kNonNegative, "", "The highest rate, which must be given", &Cycle::max_rate);
  t.honoured("cycle_first_step_size", kPositiveCount, "2000", "Steps of the rise", &Cycle::rising_steps);
  t.honoured("cycle_second_step_size", kPositiveCount, "", "Steps of the fall, by default as many",
             &Cycle::falling_steps);
  t.honoured("cycle_first_stair_count", kCount, "0", "Stairs in the rise", &Cycle::rising_stairs);
  t.honoured("cycle_second_stair_count", kCount, "", "Stairs in the fall, by default as many",
             &Cycle::falling_stairs);
  t.honoured("decay_step_size", kCount, "0", "Steps in an interval after the cycle", &Cycle::decay_step_size);
  t.honoured("decay_lr_rate", kNonNegative, "0", "The rate's decay in an interval", &Cycle::rate_decay);
  t.honoured("decay_mom_rate", kNonNegative, "0", "The same for the first beta", &Cycle::momentum_decay);
  t.honoured("cycle_momentum", kBoolean, "true", "Cycle the first beta, and set the second to 0.99",
             &Cycle::cycle_momentum);
  t.honoured("cycle_min_mom", kBeta, "0.8", "The lowest first beta", &Cycle::min_momentum);
  t.honoured("cycle_max_mom", kBeta, "0.9", "The highest first beta", &Cycle::max_momentum);
}

void add_reporting_keys(KeyTable& t) {
  t.enter("deepspeed");
  t.honoured(
      "steps_per_print", kAnything, "",
      "Steps between the console's lines, unless logging_steps is given. It also works under `shardrun run`");
  t.enter("deepspeed.tensorboard");
  t.honoured("enabled", kBoolean, "false", "Also write the TensorBoard events to output_path/job_name");
  t.honoured("output_path", kText, "runs", "A folder, relative to the working folder");
  t.honoured("job_name", kText, "DeepSpeedJobName", "The folder in output_path");
}

void add_ignored_blocks(KeyTable& t) {
  const auto ignore = [&](const std::string& block, std::string_view reason, std::string_view names) {
    t.enter("deepspeed." + block);
    t.harmless(names, kAnything, reason);
  };
  ignore("activation_checkpointing", "As under the Trainer, the job's gradient_checkpointing decides",
         "partition_activations cpu_checkpointing contiguous_memory_optimization number_checkpoints "
         "synchronize_checkpoint_boundary profile");
  ignore("aio", kTuning,
         "block_size queue_depth thread_count intra_op_parallelism single_submit overlap_events use_gds");
  ignore("compile", kTuning,
         "enabled backend deepcompile free_activation free_activation_threshold offload_activation "
         "offload_activation_pin_memory offload_opt_states offload_parameters double_buffer symmetric_memory "
         "debug_log sync_before_reduce sync_after_reduce sync_before_allgather sync_after_allgather "
         "keep_int_input_tensors keep_all_input_tensors passes");
  ignore(
      "checkpoint", kCheckpoints,
      "tag_validation load_universal use_node_local_storage parallel_write writer checkpoint_serialization");
  ignore("csv_monitor", kReporting, "enabled output_path job_name");
  ignore("wandb", kReporting, "enabled group team project");
  ignore("comet", kReporting,
         "enabled samples_log_interval project workspace api_key experiment_name experiment_key online mode");
  ignore("comms_logger", kReporting, "enabled verbose prof_all prof_ops debug");
  ignore("flops_profiler", kReporting,
         "enabled recompute_fwd_factor profile_step module_depth top_modules detailed output_file");
  ignore("timers", kReporting, "throughput");
}

}  // namespace

void add_deepspeed_keys(KeyTable& table) {
  table.group("The fp16 loss scale", Rerun::kSkips);
  add_precision_keys(table);
  table.group("Bucket sizes and offload", Rerun::kSkips);
  add_top_level_keys(table);
  add_zero_keys(table);
  table.group("The optimizer block", Rerun::kCompares);
  add_deepspeed_optimizer_keys(table);
  table.group("The scheduler block", Rerun::kCompares);
  add_scheduler_keys(table);
  table.group("Reporting", Rerun::kSkips);
  add_reporting_keys(table);
  add_ignored_blocks(table);
  table.enter("");
}

}  // namespace shardrun::config
