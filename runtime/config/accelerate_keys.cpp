#include "runtime/config/keys.h"

namespace shardrun::config {
namespace {

void add_accelerate_config_keys(KeyTable& t) {
  t.enter("accelerate_config");
  t.honoured("distributed_type",
             one_of("no MULTI_GPU MULTI_CPU DEEPSPEED FSDP",
                    "MEGATRON_LM XLA TPU MULTI_NPU MULTI_MLU MULTI_SDAA MULTI_MUSA MULTI_XPU MULTI_HPU "
                    "MULTI_NEURON MPS"),
             "", "The file must have this key. The types no, MULTI_GPU and MULTI_CPU mean stage 0");
  t.honoured("num_processes", {Shape::kInteger, -1, 4096}, "",
             "The job's nproc_per_node, times num_machines");
  t.honoured("num_machines", {Shape::kInteger, -1, 4096}, "1", "The job's nnodes");
  t.honoured("machine_rank", kCount, "0", "The job's node_rank");
  t.honoured("main_process_ip", kText, "", "The job's master_addr");
  t.honoured("main_process_port", kPort, "", "The job's master_port");
  t.honoured("mixed_precision", one_of("no fp16 bf16", "fp8"), "no", "The job's fp16 or bf16");
  t.honoured("fp16", kBoolean, "false", "The old form of mixed_precision fp16");
  t.honoured("use_cpu", kBoolean, "false", "True sets the device to cpu");
  t.honoured("gpu_ids", {Shape::kList}, "all",
             "It must be all, the first GPUs in order, or the same as CUDA_VISIBLE_DEVICES");
  t.harmless("rdzv_backend same_network", kAnything, "The coordinator is the rendezvous");
  t.harmless(
      "debug main_training_function enable_cpu_affinity downcast_bf16 dynamo_backend dynamo_config "
      "ipex_config "
      "mpirun_config commands command_file tpu_name tpu_zone tpu_env tpu_vm tpu_use_cluster tpu_use_sudo",
      kAnything, "They concern launching Python, or other hardware");
  t.unsupported("compute_environment", "local_machine", "SageMaker is not supported");
  t.unsupported("megatron_lm_config parallelism_config", "0 1", "Training is data parallel only");
  t.unsupported("fp8_config", "", "Use mixed_precision bf16");
}

void add_deepspeed_block(KeyTable& t) {
  t.enter("accelerate_config.deepspeed_config");
  t.honoured("deepspeed_config_file", kText, "",
             "The job's deepspeed, relative to this file or else to the working folder");
  t.honoured("offload_optimizer_nvme_path offload_param_nvme_path", kPath, "",
             "The folder for nvme, unless the job has an nvme_path");
  t.harmless("zero3_init_flag zero3_save_16bit_model", kBoolean, "Loading and export are always sharded");
  t.honoured("deepspeed_multinode_launcher", kText, "pdsh",
             "With standard or nossh, the command is run on each machine and the hostfile is not read");
  t.honoured("deepspeed_hostfile", kPath, "", "The job's hostfile, on several machines");
  t.honoured("deepspeed_inclusion_filter", kText, "", "The job's include");
  t.honoured("deepspeed_exclusion_filter", kText, "", "The job's exclude");
  t.unsupported("deepspeed_moe_layer_cls_names", "", "Training is data parallel only");
}

}  // namespace

void add_fsdp_keys(KeyTable& table, std::string_view block) {
  const std::size_t first = table.keys().size() + (table.find(std::string(block)) == nullptr ? 1 : 0);
  table.enter(block);
  table.honoured("sharding_strategy",
                 one_of("FULL_SHARD SHARD_GRAD_OP NO_SHARD HYBRID_SHARD HYBRID_SHARD_ZERO2 1 2 3 4 5"),
                 "FULL_SHARD", "The five strategies, by name or by number, mean stages 3, 2, 0, 3 and 2");
  table.honoured("reshard_after_forward",
                 one_of("true false FULL_SHARD SHARD_GRAD_OP NO_SHARD HYBRID_SHARD HYBRID_SHARD_ZERO2"), "",
                 "True means stage 3, and false stage 2. It may also name a strategy");
  table.honoured("offload_params", kBoolean, "false",
                 "Offload the optimizer's state, and at stage 3 the parameters, to the CPU");
  table.honoured("activation_checkpointing", kBoolean, "false", "The job's gradient_checkpointing");
  table.harmless(
      "version auto_wrap_policy transformer_layer_cls_to_wrap min_num_params backward_prefetch "
      "backward_prefetch_policy forward_prefetch limit_all_gathers use_orig_params state_dict_type "
      "cpu_ram_efficient_loading sync_module_states xla_fsdp_v2 xla_fsdp_grad_ckpt xla_fsdp_settings",
      kAnything, "They tune PyTorch's FSDP");
  table.unsupported("xla", "false", "The devices are CPUs and NVIDIA GPUs");
  table.unsupported("ignored_modules", "", "Every parameter is sharded");
  for (std::size_t i = first; i < table.keys().size(); ++i) {
    const std::string name = table.keys()[i].name.substr(block.size() + 1);
    table.alias("fsdp_" + name, name);
  }
  table.alias("cpu_offload", "offload_params");
  table.alias("fsdp_cpu_offload", "offload_params");
  table.enter("");
}

void add_accelerate_keys(KeyTable& table) {
  table.group("Other Accelerate keys", Rerun::kSkips);
  add_accelerate_config_keys(table);
  add_deepspeed_block(table);
  add_fsdp_keys(table, "accelerate_config.fsdp_config");
}

}  // namespace shardrun::config
