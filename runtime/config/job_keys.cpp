#include "runtime/config/keys.h"

namespace shardrun::config {
namespace {

constexpr Type kModel{Shape::kModel};
constexpr Type kSeed{Shape::kInteger, 0, 9e15};
constexpr Type kSteps{Shape::kNumber, 0, kMaxCount};
constexpr Type kSeconds{.shape = Shape::kNumber, .min = 0, .max = 1e8, .excludes_min = true};

void add_model_keys(KeyTable& t) {
  t.honoured("model_name_or_path", kModel, "",
             "The model. A folder with config.json and no weights trains from scratch");
  t.honoured("task", one_of("classification regression causal_lm masked_lm"), "",
             "Inferred from the model and the data if absent");
  t.honoured("do_regression", kBoolean, "", "True is the task regression");
  t.honoured("config_name", kModel, "", "Where config.json is, if not with the model");
  t.honoured("tokenizer_name", kModel, "", "Where the tokenizer is, if not with the model");
  t.honoured("model_revision", kText, "main", "The hub branch, tag or commit");
  t.honoured("cache_dir", kPath, "", "The hub cache, in place of the one under HF_HOME");
  t.honoured("config_overrides", kText, "", "Changes to config.json, as in n_layer=2,resid_pdrop=0");
  t.honoured("ignore_mismatched_sizes", kBoolean, "false", "Initialise anew the weights whose shape differs");
  t.honoured("gradient_checkpointing", kBoolean, "false",
             "Recompute each layer's activations in the backward pass");
  t.harmless("token hub_token use_auth_token push_to_hub_token", kAnything,
             "Set HF_TOKEN for a private model");
  t.harmless("trust_remote_code use_fast_tokenizer low_cpu_mem_usage use_cache", kBoolean,
             "The models and tokenizers are built in");
  t.harmless("dtype torch_dtype", kText, "Master weights are fp32; bf16 and fp16 choose the compute type");
  t.harmless("gradient_checkpointing_kwargs", kAnything, "Recomputation has one form");
  t.unsupported("model_type", "", "To train from scratch, name a folder that holds config.json");
}

void add_data_keys(KeyTable& t) {
  t.honoured("train_file", kPath, "", "The training data");
  t.honoured("validation_file", kPath, "", "The evaluation data");
  t.honoured("do_train", kBoolean, "true", "False leaves train_file out");
  t.honoured("do_eval", kBoolean, "",
             "False leaves validation_file out; true holds out part of a language model's train_file if "
             "there is none");
  t.honoured("validation_split_percentage",
             {.shape = Shape::kNumber, .min = 0, .max = 100, .excludes_max = true}, "5",
             "The part held out, if this key, do_eval or eval_strategy asks for evaluation");
  t.honoured("text_column_names", {Shape::kList}, "", "The column of the text, or the two of a pair");
  t.honoured("text_column_delimiter", kText, "", "Joins the text columns into one text");
  t.honoured("label_column_name", kText, "", "The column of the label");
  t.honoured("max_seq_length", kPositiveCount, "", "Longer rows are cut to this many tokens");
  t.honoured("block_size", kPositiveCount, "", "Tokens in a row of a causal language model");
  t.honoured("max_train_samples", kPositiveCount, "", "Train on the first rows only");
  t.honoured("max_eval_samples", kPositiveCount, "", "Evaluate on the first rows only");
  t.honoured("line_by_line", kBoolean, "false", "Each line of text is a row of a masked language model");
  t.honoured("keep_linebreaks", kBoolean, "true", "Keep the line ends of a text file");
  t.honoured("mlm_probability", {.shape = Shape::kNumber, .min = 0, .max = 1, .excludes_min = true}, "0.15",
             "The share of tokens that a masked language model predicts");
  t.honoured("train_sampling_strategy", one_of("random sequential", "group_by_length batch_rebalance"),
             "random", "The order of rows");
  t.honoured("shuffle_train_dataset", kBoolean, "false",
             "Rows are shuffled each epoch anyway; refused beside max_train_samples or sequential order");
  t.honoured("dataloader_drop_last", kBoolean, "false", "Drop an epoch's last step if it is short");
  t.honoured("seed", kSeed, "42", "Decides new weights, dropout and, without data_seed, the order of rows");
  t.honoured("data_seed", kSeed, "", "Decides the order of rows");
  t.harmless("pad_to_max_length", kBoolean, "Each batch is padded to its longest row, and padding is masked");
  t.harmless(
      "overwrite_cache remove_unused_columns dataloader_pin_memory dataloader_persistent_workers "
      "dataloader_in_order",
      kBoolean, "They tune a Python data loader");
  t.harmless("preprocessing_num_workers dataloader_num_workers dataloader_prefetch_factor shuffle_seed",
             kNumber, "They tune a Python data loader");
  t.harmless("dataloader_multiprocessing_context length_column_name", kText,
             "They tune a Python data loader");
  t.unsupported(
      "dataset_name dataset_config_name task_name train_split_name validation_split_name test_split_name "
      "remove_splits",
      "", "Save the data set to files, and name them in train_file and validation_file");
  t.unsupported("remove_columns", "", "Choose columns with text_column_names and label_column_name");
  t.unsupported("label_names", "labels", "Choose columns with text_column_names and label_column_name");
  t.unsupported("streaming group_by_length ignore_data_skip", "false",
                "Rows come in the order that train_sampling_strategy gives");
  t.unsupported("test_file do_predict", "false", "Load the trained model with from_pretrained to predict");
}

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
  t.honoured("max_grad_norm", kNonNegative, "1", "Clip the gradient to this norm; 0 turns clipping off");
  t.honoured("max_skipped_steps", kPositiveCount, "50", "This many non-finite steps in a row end the job");
  t.alias("per_gpu_train_batch_size", "per_device_train_batch_size");
  t.alias("per_gpu_eval_batch_size", "per_device_eval_batch_size");
  t.harmless("tf32 torch_compile use_liger_kernel full_determinism jit_mode_eval use_ipex", kBoolean,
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

void add_optimizer_keys(KeyTable& t) {
  t.honoured(
      "optim",
      one_of(
          "adamw_torch adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adamw_apex_fused "
          "adamw_anyprecision adamw_hf adamw paged_adamw_32bit sgd adagrad lion lion_32bit paged_lion_32bit "
          "lamb",
          "adafactor adamw_torch_4bit adamw_torch_8bit adamw_bnb_8bit adamw_8bit paged_adamw_8bit "
          "lion_8bit paged_lion_8bit ademamix ademamix_8bit paged_ademamix_32bit paged_ademamix_8bit rmsprop "
          "rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit galore_adamw galore_adamw_8bit galore_adafactor "
          "galore_adamw_layerwise galore_adamw_8bit_layerwise galore_adafactor_layerwise lomo adalomo "
          "grokadamw schedule_free_radam schedule_free_adamw schedule_free_sgd apollo_adamw "
          "apollo_adamw_layerwise stable_adamw"),
      "adamw_torch", "The optimizer");
  t.honoured("learning_rate", kNonNegative, "5e-05", "The peak rate");
  t.honoured("weight_decay", kNonNegative, "0",
             "Biases and norms are exempt, unless a DeepSpeed file has an optimizer");
  t.honoured("adam_beta1", kBeta, "0.9", "For AdamW, Lamb and Lion");
  t.honoured("adam_beta2", kBeta, "0.999", "For AdamW, Lamb and Lion");
  t.honoured("adam_epsilon", kNonNegative, "1e-08", "For AdamW and Lamb");
  t.honoured("optim_args", kDocument, "", "More settings of the optimizer, as in momentum=0.9,nesterov=true");
  t.unsupported("adafactor", "false", "Choose an optimizer with optim");
  t.unsupported("optim_target_modules", "", "Choose an optimizer with optim");
  t.enter("optim_args");
  t.honoured("momentum dampening", kNonNegative, "0", "For sgd");
  t.honoured("nesterov", kBoolean, "false", "For sgd");
  t.honoured("eps", kNonNegative, "1e-10", "For adagrad");
  t.harmless("weight_decay", kNumber, "As in the Trainer, the job's weight_decay overrides it");
  t.unsupported("lr_decay", "0", "Use lr_scheduler_type");
  t.enter("");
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
  t.harmless("ddp_bucket_cap_mb ddp_timeout local_rank", kNumber, "They tune PyTorch's DDP");
  t.harmless("ddp_backend xpu_backend", kText, "The key collectives chooses the transport");
  t.unsupported("parallelism_config mp_parameters tp_size", "0 1", "Training is data parallel only");
  add_fsdp_keys(t, "fsdp_config");
  t.honoured("accelerator_config", kDocument, "", "The Trainer's settings for its data loader");
  t.unsupported("split_batches", "false", "Use global_batch_size");
  t.harmless("dispatch_batches", kBoolean, "They tune a Python data loader");
  t.enter("accelerator_config");
  t.harmless(
      "dispatch_batches even_batches use_seedable_sampler non_blocking use_configured_state "
      "gradient_accumulation_kwargs",
      kAnything, "They tune a Python data loader");
  t.unsupported("split_batches", "false", "Use global_batch_size");
  t.enter("");
}

void add_launch_keys(KeyTable& t) {
  t.honoured("nproc_per_node", kText, "auto",
             "Workers: a number, or auto or gpu for one per GPU (one on a host without any)");
  t.honoured("device", one_of("auto cpu cuda"), "auto", "What the workers compute on");
  t.honoured("use_cpu", kBoolean, "false", "True is the device cpu");
  t.honoured("collectives", one_of("auto nccl gloo shm"), "auto", "The transport between workers");
  t.honoured("max_restarts", kCount, "3", "Recoveries before the job fails");
  t.honoured("heartbeat_timeout", kSeconds, "10", "Seconds until a silent worker is a fault");
  t.honoured("step_timeout", kSeconds, "300", "Seconds until a job without progress is a fault");
  t.alias("no_cuda", "use_cpu");
  t.alias("num_gpus", "nproc_per_node");
  t.harmless("standalone master_addr master_port", kAnything, "The coordinator picks a free port");
  t.unsupported("nnodes num_nodes", "1 1:1", "A job runs on one host");
  t.unsupported("hostfile node_rank rdzv_endpoint", "0", "A job runs on one host");
  t.unsupported("use_mps_device tpu_num_cores tpu_metrics_debug", "false",
                "The devices are CPUs and NVIDIA GPUs");
}

void add_output_keys(KeyTable& t) {
  t.honoured("output_dir", kPath, "trainer_output",
             "The folder for the model, checkpoints, metrics and logs");
  t.honoured("overwrite_output_dir", kBoolean, "false",
             "Start afresh, and do not continue from the folder's checkpoints");
  t.honoured("export_dtype", one_of("fp32 bf16 fp16 float32 bfloat16 float16"), "fp32",
             "The type of the exported weights");
  t.honoured("save_strategy", one_of("no steps epoch", "best"), "steps", "When to save a checkpoint");
  t.honoured("save_steps", kSteps, "500", "Steps between checkpoints; below 1, a fraction of all steps");
  t.honoured("save_seconds", kNonNegative, "540",
             "Also save when this long has passed; 0, the default under save_strategy no, turns that off");
  t.honoured("save_total_limit", kCount, "0", "Keep this many checkpoints; 0 keeps all");
  t.honoured("resume_from_checkpoint", kPath, "",
             "A checkpoint to start from, in place of the output folder's newest");
  t.honoured("eval_strategy", one_of("no steps epoch"), "no", "When to evaluate, besides at the end");
  t.honoured("eval_steps", kSteps, "",
             "Steps between evaluations, logging_steps by default; below 1, a fraction of all steps");
  t.honoured("logging_steps", kSteps, "500",
             "Steps between lines on a console that is not a terminal; below 1, a fraction of all steps");
  t.alias("evaluation_strategy", "eval_strategy");
  constexpr std::string_view kReporting = "They change what is reported, not what is trained";
  t.harmless(
      "logging_first_step log_on_each_node logging_nan_inf_filter disable_tqdm skip_memory_metrics "
      "include_tokens_per_second prediction_loss_only eval_on_start eval_do_concat_batches "
      "eval_use_gather_object batch_eval_metrics include_inputs_for_metrics use_legacy_prediction_loop "
      "greater_is_better",
      kBoolean, kReporting);
  t.harmless("eval_delay eval_accumulation_steps max_predict_samples", kNumber, kReporting);
  t.harmless(
      "logging_strategy logging_dir log_level log_level_replica run_name project metric_name "
      "metric_for_best_model ray_scope",
      kText, kReporting);
  t.harmless(
      "report_to debug include_num_input_tokens_seen include_for_metrics trackio_space_id trackio_bucket_id "
      "trackio_static_space_id",
      kAnything, kReporting);
  t.harmless(
      "save_only_model save_on_each_node save_safetensors enable_jit_checkpoint "
      "restore_callback_states_from_checkpoint",
      kBoolean, "A checkpoint always holds the whole state, and a signal always saves one");
  t.harmless(
      "hub_model_id hub_strategy hub_private_repo hub_always_push hub_revision push_to_hub_model_id "
      "push_to_hub_organization",
      kAnything, "They matter only with push_to_hub");
  t.unsupported("push_to_hub", "false", "Upload the output folder afterwards");
  t.unsupported("load_best_model_at_end", "false", "`shardrun export` makes a model of any checkpoint");
}

}  // namespace

void add_job_keys(KeyTable& table) {
  add_model_keys(table);
  add_data_keys(table);
  add_step_keys(table);
  add_optimizer_keys(table);
  add_schedule_keys(table);
  add_sharding_keys(table);
  add_launch_keys(table);
  add_output_keys(table);
}

}  // namespace shardrun::config
