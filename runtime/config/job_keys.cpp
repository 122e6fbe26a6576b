// Every key of a job. An entry makes a flag, a key of the job file, a line of `--help` and of docs/keys.md,
// and a word of shell completion. If it names a field, the key's value is copied there.

#include "runtime/config/cluster_config.h"
#include "runtime/config/keys.h"

namespace shardrun::config {
namespace {

using enum Rerun;

constexpr Type kModel{Shape::kModel};
constexpr Type kFiles{Shape::kFiles};
constexpr Type kList{Shape::kList};
constexpr Type kSeed{Shape::kInteger, 0, 9e15};
constexpr Type kSeconds{.shape = Shape::kNumber, .min = 0, .max = 1e8, .excludes_min = true};
constexpr Type kSecondsOrZero{Shape::kNumber, 0, kSeconds.max};
constexpr Type kOffloadDevice = one_of("none cpu nvme");
constexpr std::string_view kLoader = "They tune a Python data loader";

void add_model_keys(KeyTable& t) {
  t.group("The model", kSkips);
  t.honoured("model_name_or_path", kModel, "",
             "A folder, a hub id or an .onnx file. With config.json but no weights, it trains from scratch",
             &ModelConfig::name_or_path);
  t.honoured("task",
             one_of("classification regression causal_lm masked_lm seq2seq token_classification multi_label"),
             "", "What to train for. By default it is inferred from the model and the data", &Job::task);
  t.honoured("model_impl", one_of("auto builtin transformers"), "auto",
             "Whose code computes the model. auto is the built-in model, if there is one that can do the job",
             &ModelConfig::implementation, kCompares);
  t.honoured("attn_implementation", kText, "",
             "The attention of a model that is not built in, such as eager, sdpa or flash_attention_2",
             &ModelConfig::attn_implementation);
  t.honoured("do_regression", kBoolean, "", "True sets the task to regression");
  t.honoured("config_name", kModel, "", "Where config.json is, if not with the model",
             &ModelConfig::config_name);
  t.honoured("tokenizer_name", kModel, "", "Where the tokenizer is, if not with the model",
             &ModelConfig::tokenizer_name);
  t.honoured("model_revision", kText, "main", "The hub branch, tag or commit", &ModelConfig::revision);
  t.honoured("cache_dir", kPath, "", "The hub cache, if not the one in HF_HOME", &ModelConfig::cache_dir);
  t.honoured("config_overrides", kText, "", "Changes to config.json, as in n_layer=2,resid_pdrop=0",
             &ModelConfig::config_overrides);
  t.honoured("ignore_mismatched_sizes", kBoolean, "false", "Initialise anew the weights whose shape differs",
             &ModelConfig::ignore_mismatched_sizes);
  t.honoured("gradient_checkpointing", kBoolean, "false", "Recompute activations in the backward pass",
             &ModelConfig::gradient_checkpointing);
  t.honoured("freeze_parameters", kList, "",
             "Patterns of the parameters not to train, such as embeddings or layer.[0-2]",
             &ModelConfig::freeze_parameters, kCompares);
  t.honoured("pooling", one_of("mean cls"), "",
             "What a new head reads from an ONNX graph that ends in hidden states. The default is mean",
             &ModelConfig::pooling);
  t.honoured("trust_remote_code", kBoolean, "false",
             "Run the model's own Python code. True is refused if the tokenizer has code of its own",
             &ModelConfig::trust_remote_code);
  t.harmless("token hub_token use_auth_token push_to_hub_token", kAnything,
             "Set HF_TOKEN for a private model");
  t.harmless("use_fast_tokenizer low_cpu_mem_usage use_cache", kBoolean,
             "The models and tokenizers are built in");
  t.harmless("gradient_checkpointing_kwargs", kAnything, "Activations are always recomputed in the same way");
  t.unsupported("model_type", "", "To train from scratch, name a folder that holds config.json");
}

void add_data_keys(KeyTable& t) {
  t.group("The data", kSkips);
  t.honoured("train_file", kFiles, "", "The training data");
  t.honoured("validation_file", kFiles, "", "The evaluation data");
  t.honoured("test_file", kFiles, "", "The rows to predict labels for");
  t.honoured("do_train", kBoolean, "",
             "Train on train_file. This is the default, unless do_eval or do_predict is true");
  t.honoured(
      "do_eval", kBoolean, "",
      "False skips validation_file. Without one, true holds out part of a language model's train_file");
  t.honoured("do_predict", kBoolean, "", "False skips test_file");
  t.honoured("validation_split_percentage",
             {.shape = Shape::kNumber, .min = 0, .max = 100, .excludes_max = true}, "5",
             "The percentage held out, if this key, do_eval or eval_strategy asks for evaluation");
  t.honoured("text_column_names", kList, "", "The column of the text, or the two columns of a pair",
             &DataConfig::text_column_names, Also{"text_column_name text_column"});
  t.honoured("text_column_delimiter", kText, "", "Join the text columns with this between them",
             &DataConfig::text_column_delimiter);
  t.honoured("label_column_name", kText, "", "The column of the label", &DataConfig::label_column_name);
  t.honoured("max_seq_length", kPositiveCount, "", "Cut rows to this many tokens",
             &DataConfig::max_seq_length);
  t.honoured("max_train_samples", kPositiveCount, "", "Train on this many of the first rows",
             &DataConfig::max_train_samples);
  t.honoured("max_eval_samples", kPositiveCount, "", "Evaluate on this many of the first rows");
  t.honoured("max_predict_samples", kPositiveCount, "", "Predict for this many of the first rows");
  t.honoured("preprocessing_num_workers", {Shape::kInteger, 0, 1024}, "",
             "Threads that tokenise. The default is one for each core, up to 16", &DataConfig::threads,
             Also{"dataset_num_proc"});
  t.honoured("data_cache_dir", kPath, "",
             "Where tokenised rows are kept, in place of ~/.cache/shardrun/data");
  t.honoured("overwrite_cache", kBoolean, "false", "Tokenise again, whatever the cache holds",
             &DataConfig::overwrite_cache);
  t.harmless("pad_to_max_length", kBoolean, "Each batch is padded to its longest row, and padding is masked");
  t.harmless("remove_unused_columns", kBoolean, "A column that would reach the model is used or refused");
  t.harmless("dataloader_pin_memory dataloader_persistent_workers dataloader_in_order", kBoolean, kLoader);
  t.harmless("dataloader_num_workers dataloader_prefetch_factor", kNumber, kLoader);
  t.harmless("dataloader_multiprocessing_context length_column_name", kText, kLoader);
  t.unsupported("remove_columns", "", "Choose columns with text_column_names and label_column_name");
  t.unsupported("label_names", "labels", "Choose columns with text_column_names and label_column_name");

  t.group("Language models", kSkips);
  t.honoured("block_size", kPositiveCount, "", "Tokens in a row", &DataConfig::block_size);
  t.honoured("completion_only_loss", kBoolean, "true", "Leave a row's prompt out of the loss",
             &DataConfig::completion_only_loss);
  t.honoured("line_by_line", kBoolean, "false", "Make each line of text a row of a masked language model",
             &DataConfig::line_by_line);
  t.honoured("keep_linebreaks", kBoolean, "true", "Keep the line ends of a causal model's text file",
             &DataConfig::keep_linebreaks);
  t.honoured("mlm_probability", {.shape = Shape::kNumber, .min = 0, .max = 1, .excludes_min = true}, "0.15",
             "The share of tokens that are masked", &DataConfig::mlm_probability, kCompares);

  add_chat_keys(t);
  add_task_keys(t);

  t.group("Seeds and the order of rows", kSkips);
  t.honoured("seed", kSeed, "42", "The seed of new weights, dropout and the order of rows", &Job::seed,
             kCompares);
  t.honoured("data_seed", kSeed, "", "Takes the place of seed for the order of rows", kCompares);
  t.honoured("train_sampling_strategy", one_of("random sequential", "group_by_length batch_rebalance"),
             "random", "The order of rows");
  t.honoured("shuffle_train_dataset", kBoolean, "false",
             "Rows are shuffled anyway. True is refused beside max_train_samples or sequential order");
  t.honoured("shuffle_seed", kSeed, "42", "With shuffle_train_dataset, another value gives another order");
  t.unsupported("streaming group_by_length ignore_data_skip", "false",
                "Rows come in the order that train_sampling_strategy gives");
}

void add_dataset_keys(KeyTable& t) {
  t.group("Data sets on the hub", kSkips);
  t.honoured("dataset_name", kModel, "", "A data set's hub id or folder, in place of train_file");
  t.honoured("dataset_config_name", kText, "", "Its subset, if it has several", Also{"dataset_config"});
  t.honoured("dataset_revision", kText, "main", "Its branch, tag or commit");
  t.honoured(
      "task_name", kText, "",
      "One of GLUE's tasks, such as mrpc, with its data and metrics, or run_ner.py's ner, pos or chunk");
  t.honoured("train_split_name", kText, "train", "The split to train on", Also{"dataset_train_split"});
  t.honoured("validation_split_name", kText, "",
             "The split to evaluate. If evaluation is asked for, the default is validation, or else test",
             Also{"dataset_test_split"});
  t.honoured("test_split_name", kText, "",
             "The split to predict labels for. With do_predict, the default is test");
  t.honoured("remove_splits", kList, "", "Splits that are never chosen by default");
  t.unsupported("dataset_streaming", "false", "The splits that a job uses are downloaded whole");
}

void add_step_keys(KeyTable& t) {
  t.group("Batches and steps", kSkips);
  t.honoured("per_device_train_batch_size", kPositiveCount, "8", "Rows in one forward pass of one rank",
             Also{"per_gpu_train_batch_size"}, in_deepspeed("train_micro_batch_size_per_gpu"));
  t.honoured("gradient_accumulation_steps", kPositiveCount, "1", "Forward passes of one rank in a step",
             in_deepspeed("gradient_accumulation_steps"), in_accelerate("gradient_accumulation_steps"));
  t.honoured("global_batch_size", kPositiveCount, "",
             "Rows in a step, at any number of ranks. The accumulation steps follow from it",
             in_deepspeed("train_batch_size"));
  t.honoured("dataloader_drop_last", kBoolean, "false", "Drop an epoch's last step if it is short",
             &DataConfig::drop_last, in_deepspeed("dataloader_drop_last"));
  t.honoured("num_train_epochs", {.shape = Shape::kNumber, .min = 0, .max = kMaxCount, .excludes_min = true},
             "3", "Passes over the data", &Job::num_train_epochs, kCompares);
  t.honoured("max_steps", {Shape::kInteger, -1, kMaxCount}, "-1",
             "If positive, this many steps replace num_train_epochs", &Job::max_steps, kCompares);
  t.honoured("max_grad_norm", kNonNegative, "1", "Clip the gradient to this norm. 0 turns clipping off",
             &EngineConfig::max_grad_norm, kCompares, in_deepspeed("gradient_clipping", "1"),
             in_accelerate("gradient_clipping"));
  t.honoured("max_skipped_steps", kPositiveCount, "50",
             "End the job after this many steps in a row whose gradient is not finite",
             &EngineConfig::max_skipped_steps);
  t.unsupported("label_smoothing_factor neftune_noise_alpha", "0",
                "The loss is plain cross-entropy or squared error");
  t.unsupported("average_tokens_across_devices", "true",
                "A step's loss is always the mean over all ranks' tokens");
  t.unsupported("auto_find_batch_size", "false", "`shardrun plan` shows what fits");
  t.unsupported("past_index", "-1", "No state passes from one batch to the next");
}

void add_schedule_keys(KeyTable& t) {
  t.group("The learning rate's schedule", kCompares);
  t.honoured(
      "lr_scheduler_type",
      one_of("linear cosine constant constant_with_warmup cosine_with_restarts cosine_with_min_lr polynomial "
             "inverse_sqrt",
             "reduce_lr_on_plateau greedy warmup_stable_decay cosine_warmup_with_min_lr"),
      "linear", "The schedule, unless a DeepSpeed file has a scheduler");
  t.honoured("warmup_steps", kSteps, "0", "Steps of warm-up. Below 1, it is a fraction of all steps");
  t.honoured("warmup_ratio", kFraction, "0", "Warm-up as a fraction of all steps, if warmup_steps is 0");
  t.honoured("lr_scheduler_kwargs", kDocument, "", "More settings of the schedule");
  t.enter("lr_scheduler_kwargs");
  t.honoured("num_cycles", kNonNegative, "",
             "A cosine schedule's cycles: 0.5 by default, or 1 with restarts");
  t.honoured("min_lr min_lr_rate", kNonNegative, "",
             "cosine_with_min_lr needs one: its last rate, or that rate as a share of the peak");
  t.honoured("lr_end", kNonNegative, "1e-07", "The last rate of the polynomial schedule");
  t.honoured("power", kNonNegative, "1", "The power of the polynomial schedule");
  t.honoured("timescale", kPositiveCount, "",
             "The timescale of inverse_sqrt. The default is the warm-up steps, or 10000 without any");
  t.enter("");
}

void add_job_precision_keys(KeyTable& t) {
  constexpr std::string_view kImplementations = "They choose among PyTorch's implementations";
  t.group("Precision", kSkips);
  t.honoured("bf16", kBoolean, "false", "Compute in bf16, with fp32 master weights",
             in_deepspeed("bf16.enabled"));
  t.honoured("fp16", kBoolean, "false", "Compute in fp16, with loss scaling and fp32 master weights",
             in_deepspeed("fp16.enabled"));
  t.honoured("dtype", one_of("auto float32 bfloat16 float16"), "",
             "A 16-bit type turns on bf16 or fp16, unless that key is false or the other is true. Master "
             "weights are always fp32",
             Also{"torch_dtype"});
  t.honoured("bf16_full_eval fp16_full_eval", kBoolean, "false",
             "True fills a DeepSpeed file's \"auto\". Evaluation always runs in the precision of training");
  t.honoured("tf32", kBoolean, "false", "Multiply fp32 matrices in TF32, on Ampere or later GPUs",
             &Job::tf32);
  t.honoured("full_determinism", kBoolean, "false",
             "On a GPU, use only kernels that repeat their results, as CPU runs always do",
             &Job::full_determinism);
  t.harmless("torch_compile use_liger_kernel jit_mode_eval use_ipex", kBoolean, kImplementations);
  t.harmless(
      "torch_compile_backend torch_compile_mode torchdynamo half_precision_backend fp16_backend "
      "fp16_opt_level",
      kText, kImplementations);
  t.harmless("liger_kernel_config torch_empty_cache_steps", kAnything, kImplementations);
}

void add_sharding_keys(KeyTable& t) {
  t.group("Sharding and offload", kSkips);
  t.honoured("zero_stage", {Shape::kInteger, 0, 3}, "2",
             "Stage 1 shards the optimizer's state, 2 the gradients too, and 3 the parameters too",
             &ZeroConfig::stage, in_deepspeed("zero_optimization.stage", "0"),
             in_accelerate("zero_stage", "2"));
  t.honoured("offload_optimizer", kOffloadDevice, "none", "Where the optimizer's state is kept",
             &ZeroConfig::offload_optimizer, in_deepspeed("zero_optimization.offload_optimizer.device"),
             in_accelerate("offload_optimizer_device", "none"));
  t.honoured("offload_param", kOffloadDevice, "none", "Where the parameters are kept, at stage 3 only",
             &ZeroConfig::offload_param, in_deepspeed("zero_optimization.offload_param.device"),
             in_accelerate("offload_param_device", "none"));
  t.honoured("gradient_sums", one_of("auto fp32 bf16"), "auto",
             "The type in which stages 2 and 3 keep gradient sums that are not offloaded. auto is fp32, but "
             "bf16 for 8-bit AdamW in bf16 when a step has only one micro-batch",
             Rerun::kCompares);
  t.honoured("nvme_path", kPath, "",
             "The folder for nvme offload. It overrides those in a DeepSpeed or Accelerate file");
  t.harmless("ddp_find_unused_parameters ddp_broadcast_buffers ddp_static_graph", kBoolean,
             "They tune PyTorch's DDP");
  t.harmless("ddp_bucket_cap_mb local_rank", kNumber, "They tune PyTorch's DDP");
  t.harmless("ddp_timeout", kNumber, "The key step_timeout says when a wait is a fault");
  t.harmless("ddp_backend xpu_backend", kText, "The key collectives chooses the transport");
  t.unsupported("parallelism_config mp_parameters tp_size", "0 1", "Training is data parallel only");
}

void add_peer_keys(KeyTable& t) {
  t.group("Settings written for other trainers", kSkips);
  t.honoured("deepspeed", kDocument, "", "A DeepSpeed configuration");
  t.honoured("accelerate_config", kDocument, "", "A YAML file from `accelerate config`");
  t.honoured("sharded_ddp",
             {.shape = Shape::kChoices, .choices = "simple zero_dp_2 zero_dp_3 offload auto_wrap"}, "",
             "FairScale's mode. zero_dp_3 means stage 3, and the other two modes stage 2");
  t.honoured(
      "fsdp",
      {.shape = Shape::kChoices,
       .choices = "full_shard shard_grad_op no_shard hybrid_shard hybrid_shard_zero2 offload auto_wrap"},
      "", "FSDP's mode, which chooses the matching stage and offload");
  t.honoured("fsdp_config", kDocument, "", "More settings for fsdp");
  add_fsdp_keys(t, "fsdp_config");
  t.harmless("fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap", kAnything,
             "Sharding needs no wrapping");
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

void add_output_keys(KeyTable& t) {
  t.group("Output and checkpoints", kSkips);
  t.honoured("output_dir", kPath, "trainer_output", "The folder for the model, checkpoints, metrics and logs",
             &Job::output_dir);
  t.honoured("overwrite_output_dir", kBoolean, "false",
             "Replace the checkpoints, model and results there, unless the same command left them unfinished",
             &Job::overwrite_output_dir);
  t.honoured("export_dtype", one_of("fp32 bf16 fp16 float32 bfloat16 float16"), "fp32",
             "The type of the exported weights");
  t.honoured("save_strategy", one_of("no steps epoch best"), "steps",
             "When to save a checkpoint. With best, it is after each evaluation that is the best so far",
             &SaveConfig::strategy);
  t.honoured("save_steps", kSteps, "500",
             "Steps between checkpoints. Below 1, it is a fraction of all steps");
  t.honoured("save_seconds", kNonNegative, "540",
             "Also save after this many seconds. 0 is never, and is the default if save_strategy is no");
  t.honoured("save_total_limit", {Shape::kInteger, -kMaxCount, kMaxCount}, "0",
             "Keep this many checkpoints. 0 or less keeps all", &SaveConfig::total_limit);
  t.honoured("save_only_model", kBoolean, "false", "Keep the optimizer's state in the newest checkpoint only",
             &SaveConfig::only_model);
  t.honoured("resume_from_checkpoint", kPath, "",
             "A checkpoint to start from. True requires one in output_dir, and false that there is none");
  t.honoured("logging_steps", kSteps, "500",
             "Steps between lines if the output is not a terminal. Below 1, it is a fraction of all steps");
  t.honoured("profile", kBoolean, "false", "Write a Chrome trace, and show where time goes", &Job::profile);
  t.honoured("report_to", kList, "none", "Also send metrics and settings to these trackers: wandb, mlflow");
  t.honoured("run_name", kText, "", "The run's name in those trackers");
  constexpr std::string_view kReporting = "They change what is reported, not what is trained";
  t.harmless(
      "logging_first_step log_on_each_node logging_nan_inf_filter disable_tqdm skip_memory_metrics "
      "include_tokens_per_second prediction_loss_only eval_do_concat_batches "
      "eval_use_gather_object batch_eval_metrics include_inputs_for_metrics use_legacy_prediction_loop",
      kBoolean, kReporting);
  t.harmless("eval_accumulation_steps", kNumber, kReporting);
  t.harmless("logging_strategy logging_dir log_level log_level_replica project metric_name ray_scope", kText,
             kReporting);
  t.harmless(
      "debug include_num_input_tokens_seen include_for_metrics trackio_space_id trackio_bucket_id "
      "trackio_static_space_id",
      kAnything, kReporting);
  t.harmless(
      "save_on_each_node save_safetensors enable_jit_checkpoint restore_callback_states_from_checkpoint",
      kBoolean,
      "Checkpoints have one format, in a folder that all nodes share, and a signal always saves one");
  t.harmless(
      "hub_model_id hub_strategy hub_private_repo hub_always_push hub_revision push_to_hub_model_id "
      "push_to_hub_organization",
      kAnything, "They matter only with push_to_hub");
  t.unsupported("push_to_hub", "false", "Upload the output folder afterwards");
}

void add_evaluation_keys(KeyTable& t) {
  t.group("Evaluation", kSkips);
  t.honoured("eval_strategy", one_of("no steps epoch"), "no", "When to evaluate, besides at the end",
             &Job::eval_strategy, Also{"evaluation_strategy"});
  t.honoured("eval_steps", kSteps, "",
             "Steps between evaluations, logging_steps by default. Below 1, it is a fraction of all steps");
  t.honoured("eval_delay", kNonNegative, "0",
             "Steps before the first evaluation, or epochs if eval_strategy is epoch", &Job::eval_delay);
  t.honoured("eval_on_start", kBoolean, "false", "Also evaluate before the first step", &Job::eval_on_start);
  t.honoured("per_device_eval_batch_size", kPositiveCount, "8", "Rows in one forward pass of an evaluation",
             &BatchConfig::eval, Also{"per_gpu_eval_batch_size"});
  t.honoured("load_best_model_at_end", kBoolean, "false",
             "Export, evaluate and predict with the weights that had the best evaluation");
  t.honoured("metric_for_best_model", kText, "",
             "The metric that ranks evaluations, such as f1. By default load_best_model_at_end uses loss");
  t.honoured("greater_is_better", kBoolean, "", "The default is true, except for loss, mse and perplexity");
  t.honoured(
      "early_stopping_patience", kCount, "0",
      "Stop after this many evaluations in a row in which metric_for_best_model, or else the loss, does "
      "not improve. 0 never stops",
      kCompares);
  t.honoured("early_stopping_threshold", kNonNegative, "0",
             "An improvement counts only if it is more than this", kCompares);
}

void add_worker_keys(KeyTable& t) {
  t.group("Workers and recovery", kSkips);
  t.honoured("nproc_per_node", kText, "auto",
             "Workers on each node: a number, cpu (one per core), gpu (one per GPU) or auto (gpu, or else 1)",
             Also{"num_gpus num_accelerators"});
  t.honoured("device", one_of("auto cpu cuda"), "auto", "What the workers compute on", &LaunchConfig::device);
  t.honoured("use_cpu", kBoolean, "false", "True sets the device to cpu", Also{"no_cuda"});
  t.honoured("collectives", one_of("auto nccl gloo shm"), "auto", "The transport between workers",
             &LaunchConfig::collectives);
  t.honoured("max_restarts", {Shape::kInteger, 0, std::numeric_limits<int>::max()}, "3",
             "Recoveries before the job fails. A checkpoint of a later step starts the count again",
             &LaunchConfig::max_restarts);
  t.honoured("heartbeat_timeout", kSeconds, "10", "Seconds until a silent worker counts as lost",
             &LaunchConfig::heartbeat_timeout_seconds);
  t.honoured("step_timeout", kSeconds, "300", "Seconds until a job without progress counts as hung",
             &LaunchConfig::step_timeout_seconds);
  t.unsupported("use_mps_device tpu_num_cores tpu_metrics_debug", "false",
                "The devices are CPUs and NVIDIA GPUs");
}

void add_cluster_keys(KeyTable& t) {
  constexpr std::string_view kCoordinator = "The coordinator is the rendezvous";
  t.group("Several nodes", kSkips);
  t.honoured("nnodes", kText, "",
             "The number of nodes (by default 1, or all listed), or MIN:MAX to go on as they come and go",
             Also{"num_nodes"});
  t.honoured("min_elastic_nodes max_elastic_nodes", {Shape::kInteger, 1, kMaxNodes}, "",
             "min_elastic_nodes and max_elastic_nodes together stand for nnodes MIN:MAX");
  t.honoured("standalone", kBoolean, "false", "Use this node alone, whatever Slurm or nnodes says");
  t.honoured("node_rank", {Shape::kInteger, 0, kMaxNodes}, "", "This node's number. Node 0 coordinates");
  t.honoured("master_addr", kText, "", "The coordinator's host");
  t.honoured("master_port", kPort, "0", "The coordinator's port. 0 takes any free one");
  t.honoured("rdzv_endpoint", kText, "", "HOST[:PORT], in place of master_addr and master_port");
  t.honoured("rdzv_id", kText, "", "A node joins only a job that has the same id", &ClusterConfig::rdzv_id);
  t.honoured("local_addr", kText, "", "The address at which the other nodes reach this one");
  t.honoured("join_timeout", kSeconds, "600", "Seconds to wait for enough nodes",
             &ClusterConfig::join_timeout_seconds);
  t.honoured("last_call_timeout", kSecondsOrZero, "5", "Seconds to wait for more nodes once there are MIN",
             &ClusterConfig::last_call_seconds);
  t.honoured("requeue", kBoolean, "false", "Have Slurm requeue a job that a signal stopped",
             &ClusterConfig::requeue);
  t.harmless("rdzv_backend", one_of("static c10d", "etcd etcd-v2"), kCoordinator);
  t.honoured("rdzv_conf", kDocument, "", "torchrun's settings for the rendezvous, as in timeout=900");
  t.enter("rdzv_conf");
  t.honoured("timeout join_timeout", kSecondsOrZero, "",
             "The job's join_timeout. If both are given, the second wins");
  t.honoured("last_call_timeout", kSecondsOrZero, "", "The job's last_call_timeout");
  t.honoured("is_host", kBoolean, "",
             "Whether this node is the endpoint, for one that does not know itself by that name");
  t.harmless(
      "read_timeout close_timeout heartbeat_timeout keep_alive_interval keep_alive_max_attempt store_type "
      "use_libuv",
      kAnything, kCoordinator);
  t.enter("");

  t.group("Starting other hosts", kSkips);
  t.honoured("hostfile", kPath, "", "Run over ssh on the hosts in this file, whose lines are HOST slots=N",
             &ClusterConfig::hostfile);
  t.honoured("include", kText, "", "Use only these hosts and slots: HOST[:SLOT,...], joined by @",
             &ClusterConfig::include);
  t.honoured("exclude", kText, "", "Leave out these hosts and slots, written as for include",
             &ClusterConfig::exclude);
  t.honoured("ssh_port", kPort, "0", "The hosts' ssh port. 0 leaves it to ssh", &ClusterConfig::ssh_port);
  t.honoured("launcher_args", kText, "", "More options for ssh", &ClusterConfig::launcher_args);
  t.honoured("no_ssh", kBoolean, "false",
             "You run the command on each host of the hostfile yourself, with its node_rank",
             &ClusterConfig::no_ssh);
  t.honoured("venv_script", kText, "", "A script that each host sources first", &ClusterConfig::venv_script);
  t.honoured("agents", kList, "", "Run on the hosts where `shardrun agent` listens at these HOST[:PORT]");

  t.group("Security", kSkips);
  t.honoured("secret_file", kPath, "", "The nodes' shared secret, by default ~/.config/shardrun/secret",
             &ClusterConfig::secret_file);
  t.honoured("api_address", kText, "",
             "The HOST[:PORT] on which the coordinator listens. 0.0.0.0 opens its API to other hosts");
  t.honoured("tls_certificate", kPath, "",
             "The coordinator's certificate, as PEM. By default one is made for the job",
             &ClusterConfig::tls_certificate);
  t.honoured("tls_key", kPath, "", "That certificate's key, as PEM", &ClusterConfig::tls_key);
}

/// The rest of torchrun's flags, and of the deepspeed launcher's.
void add_supervision_keys(KeyTable& t) {
  constexpr std::string_view kLogs = "Each rank's log is in output_dir, and the console shows the job";
  constexpr std::string_view kProcesses = "They tune how a Python script's processes are started and watched";
  constexpr std::string_view kHosts =
      "Hosts are reached with ssh or srun, and nnodes says whether they may come and go";
  t.harmless(
      "log_dir redirects tee local_ranks_filter role logs_specs event_log_handler duplicate_stdout_filters "
      "duplicate_stderr_filters enable_each_rank_log",
      kText, kLogs);
  t.harmless("quiet", kBoolean, kLogs);
  t.harmless("monitor_interval shutdown_timeout", kNonNegative, kProcesses);
  t.harmless("start_method numa_binding bind_core_list", kText, kProcesses);
  t.harmless("virtual_local_rank no_local_rank use_env save_pid bind_cores_to_rank", kBoolean, kProcesses);
  t.harmless("launcher", kText, kHosts);
  t.harmless("no_ssh_check force_multi elastic_training", kBoolean, kHosts);
  t.harmless("signals_to_handle",
             {.shape = Shape::kChoices,
              .choices = "SIGTERM SIGINT SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGXCPU SIGPWR"},
             "The signals that stop a job with a checkpoint are always the same");
  t.unsupported("module no_python run_path", "false", "To start a program of your own, use `shardrun run`");
  t.unsupported("autotuning", "", "`shardrun plan` shows what fits");
}

}  // namespace

void add_job_keys(KeyTable& t) {
  add_model_keys(t);
  add_data_keys(t);
  add_dataset_keys(t);
  add_step_keys(t);
  t.group("The optimizer", kCompares);
  add_optimizer_keys(t);
  add_schedule_keys(t);
  add_lora_keys(t);
  add_job_precision_keys(t);
  add_sharding_keys(t);
  add_output_keys(t);
  add_evaluation_keys(t);
  add_worker_keys(t);
  add_cluster_keys(t);
  add_supervision_keys(t);
  add_peer_keys(t);
}

}  // namespace shardrun::config
