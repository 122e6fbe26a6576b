// Every key that is given has its effect, or is named, or is refused.

#include <array>

#include "runtime/base/host_cores.h"
#include "runtime/base/text.h"
#include "runtime/config/parts.h"
#include "runtime/config/source.h"
#include "tests/config/fixture.h"

namespace shardrun::config {
namespace {

class Keys : public JobFixture {
 protected:
  std::string problems(std::string_view flags) const {
    try {
      job(flags);
    } catch (const InputError& error) {
      return error.what();
    }
    return "";
  }

  ClusterConfig cluster(std::string_view flags) const { return resolve_cluster(source(flags)); }
};

TEST_F(Keys, AllProblemsOfTheFlagsAndTheFilesComeInOneMessage) {
  folder_.write("ds.json", "{fp16: {enabled: 'maybe', los_scale: 1}, zero_optimization: {stag: 3}, zzz: 1}");
  write_job("deepspeed: 'ds.json', 'a.b': 1, packingg: true, seed: -1, warmup_step: 3");
  const std::string flags = "--no_such_thing 8 16 --neither --nor=1 --bf16 --learning_rte -1 --zero_stage 7";
  EXPECT_TRUE(
      refused(flags, {"13 problems", "--no_such_thing;", "--neither;", "--nor;", "--learning_rte;",
                      "--zero_stage is", "a.b in job.json", "packingg in job.json", "seed in job.json",
                      "warmup_step in job.json", "fp16.enabled in ds.json", "fp16.los_scale in ds.json",
                      "zero_optimization.stag in ds.json", "zzz in ds.json"}));
  // The other nodes have the same flags, so there is no coordinator to tell.
  EXPECT_THROW(read_partial_job({"--nor", "1", path("job.json")}), InputError);
  EXPECT_TRUE(mentions({read_partial_job({path("job.json")}).problem}, {"8 problems"}));
  try {
    resolve_deepspeed(path("ds.json"), {});
    FAIL();
  } catch (const InputError& error) {
    EXPECT_TRUE(mentions({error.what()}, {"4 problems", "maybe", "los_scale", "stag", "zzz"}));
  }
}

TEST_F(Keys, AFileOfNothingButUnknownKeysGivesAMessageOfBoundedLength) {
  std::string members;
  for (int i = 0; i < 5000; ++i) members += fmt::format("row{}: 1\n", i);
  write_job(members);
  EXPECT_TRUE(refused("", {"5000 problems"}));
  EXPECT_LT(problems("").size(), 10'000);
}

TEST_F(Keys, AKeyIsSuggestedOnlyIfItIsClose) {
  for (const char* far : {"adapter", "kl_coefficient", "reward_funcs", "x", "rank"})
    EXPECT_EQ(problems(fmt::format("--{} 8", far)), fmt::format("unknown key --{}; remove it", far));
  for (const auto& [typed, meant] : std::vector<std::pair<std::string, std::string>>{
           {"lr", "learning_rate"},
           {"sede", "seed"},
           {"Learning_Rate", "learning_rate"},
           {"epochs", "num_train_epochs"},
           {"grad_accum_steps", "gradient_accumulation_steps"},
           {"per_device_train_batchsize", "per_device_train_batch_size"}}) {
    EXPECT_TRUE(problems("--" + typed + " 1").ends_with("the nearest valid one is --" + meant)) << typed;
  }
  EXPECT_EQ(problems("--device tensor_processor").find("nearest"), std::string::npos);
  EXPECT_EQ(close_match("b", {"a"}), std::nullopt);
  EXPECT_EQ(close_match("tarin", {"plan", "train"}), "train");
  EXPECT_EQ(close_match("train", {}), std::nullopt);
}

TEST_F(Keys, AnUnknownKeyShowsWhatCannotBeSeen) {
  write_job(R"("seed\u200b": 1, "seed ": 2)");
  EXPECT_TRUE(refused("", {R"("seed\u200b" in job.json)", R"("seed " in job.json)"}));
}

TEST_F(Keys, AKeyThatTheOtherSettingsLeaveUnreadIsNamed) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"--optim sgd --adam_beta1 0.5 --adam_beta2 0.999", "--adam_beta1"},
      {"--warmup_steps 3 --warmup_ratio 0.5", "--warmup_ratio"},
      {"--lora_r 8", "--lora_r"},
      {"--nvme_path /swap", "--nvme_path"},
      {"--standalone --nnodes 2", "--nnodes"},
      {"--deepspeed {scheduler:{type:'WarmupLR'}} --lr_scheduler_kwargs {power:2}",
       "--lr_scheduler_kwargs.power"},
      {"--deepspeed {fp16:{enabled:'auto',loss_scale:8,hysteresis:2}}", "--deepspeed.fp16.loss_scale"}};
  for (const auto& [flags, name] : cases)
    EXPECT_EQ(job(flags).notes, std::vector{"without effect beside the other settings: " + name}) << flags;
  EXPECT_TRUE(mentions(resolve_deepspeed("{zero_optimization: {stage: 2, max_live_parameters: 9}}", {}).notes,
                       {"without effect", "max_live_parameters"}));
}

TEST_F(Keys, EveryKeyThatNamesAFieldIsRead) {
  const Job found = job("--fp16 --use_peft --deepspeed {scheduler:{type:'LRRangeTest'}}");
  const Job cycled = job("--deepspeed {scheduler:{type:'OneCycle',params:{cycle_min_lr:0,cycle_max_lr:1}}}");
  Settings settings = unpack(source(""));
  cluster_of(settings);
  const Job clustered{.settings = settings.record()};
  for (const Key& key : key_table().keys()) {
    if (!key.fill || key.fallback.empty()) continue;
    const auto has_read = [&](const Job* one) { return setting(*one, key.name).value != "(missing)"; };
    EXPECT_TRUE(std::ranges::any_of(std::array{&found, &cycled, &clustered}, has_read)) << key.name;
  }
}

TEST(KeyTable, OneEntryGivesTheFieldTheSpellingsAndThePeers) {
  KeyTable table;
  table.group("Heading", Rerun::kSkips);
  table.honoured("seed", kCount, "42", "Help", &Job::seed, Rerun::kCompares, Also{"sow"},
                 in_deepspeed("a.b"));
  const Key& key = *table.find("sow");
  EXPECT_EQ(std::tuple(key.name, key.group, key.rerun), std::tuple("seed", "Heading", Rerun::kCompares));
  const Key& peer = *table.find("deepspeed.a.b");
  EXPECT_EQ(std::tuple(peer.job_key, peer.type.max, peer.rerun), std::tuple("seed", kMaxCount, key.rerun));

  Settings settings(Entries{{"seed", {.value = "7"}}});
  DataConfig other;
  key.fill(settings, &other);
  EXPECT_EQ(other.seed, 42);
  Job job;
  key.fill(settings, &job);
  EXPECT_EQ(job.seed, 7);
}

TEST(KeyTable, EveryKeyIsInABlockThatExists) {
  for (const Key& key : key_table().keys()) {
    const std::size_t dot = key.name.rfind('.');
    EXPECT_TRUE(dot == std::string::npos || key_table().find(key.name.substr(0, dot)) != nullptr) << key.name;
  }
}

// Checkpoints hold the values of these keys, and a run's name is made from them.
TEST(KeyTable, RerunsCompareWhatTheyAlwaysHave) {
  const auto compared = [](const std::string& name) {
    return key_table().find(name)->rerun == Rerun::kCompares;
  };
  for (const std::string& name :
       split("freeze_parameters mlm_probability seed data_seed num_train_epochs max_steps max_grad_norm "
             "learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon optim_args.momentum "
             "lr_scheduler_type "
             "warmup_steps warmup_ratio lr_scheduler_kwargs.power deepspeed.gradient_clipping "
             "deepspeed.optimizer.type deepspeed.optimizer.params.betas "
             "deepspeed.scheduler.params.cycle_min_lr "
             "accelerate_config.deepspeed_config.gradient_clipping")) {
    EXPECT_TRUE(compared(name)) << name;
  }
  for (const std::string& name :
       split("optim model_name_or_path train_file block_size global_batch_size max_skipped_steps bf16 tf32 "
             "zero_stage save_steps nnodes deepspeed.train_batch_size deepspeed.fp16.loss_scale "
             "accelerate_config.num_processes")) {
    EXPECT_FALSE(compared(name)) << name;
  }
  EXPECT_EQ(name_of(Task::kClassification) + ' ' + name_of(Task::kMaskedLm), "classification masked_lm");
  EXPECT_EQ(name_of(Precision::kFp32) + name_of(Precision::kBf16) + name_of(Precision::kFp16),
            "fp32bf16fp16");
}

TEST_F(Keys, AKeyThatHasItsEffectIsNotNamed) {
  for (const char* flags :
       {"--fsdp --fsdp_config {reshard_after_forward:true,sharding_strategy:1,cpu_offload:true}",
        "--fsdp --zero_stage 3", "--do_train --do_eval --do_predict false --dtype bfloat16 --block_size 8",
        "--sharded_ddp simple",
        "--nnodes 2 --node_rank 1 --master_addr a --master_port 1 --requeue --rdzv_id x",
        "--optim adamw_torch_fused --deepspeed {optimizer:{type:'AdamW'},scheduler:{type:'WarmupLR'}}",
        "--warmup_ratio 0.1 --warmup_steps 0 --nproc_per_node 2 --use_cpu --tf32"}) {
    EXPECT_EQ(job(flags).notes, std::vector<std::string>()) << flags;
  }
  EXPECT_EQ(resolve_deepspeed("{scheduler: {type: 'WarmupLR'}, dataloader_drop_last: true}", {}).notes,
            std::vector<std::string>());
}

TEST_F(Keys, AccumulationMayComeFromTheAcceleratorsSettings) {
  write_job("accelerator_config: {gradient_accumulation_kwargs: {num_steps: 4, sync_each_batch: true}}");
  EXPECT_EQ(job().batch.global, 64);
  EXPECT_TRUE(mentions(job().notes, {"ignored", "sync_each_batch"}));
  EXPECT_EQ(job("--gradient_accumulation_steps 1").batch.global, 64);
  EXPECT_EQ(job("--deepspeed {gradient_accumulation_steps:'auto'}").batch.global, 64);
  EXPECT_TRUE(
      refused("--gradient_accumulation_steps 2", {"--gradient_accumulation_steps is 2", "num_steps"}));
  EXPECT_TRUE(refused("--deepspeed {gradient_accumulation_steps:2}", {"num_steps", "is 2"}));
  EXPECT_TRUE(refused("--accelerator_config {gradient_accumulation_kwargs:{steps:2}}", {"num_steps"}));
}

TEST_F(Keys, FsdpsCheckpointingHoldsBesideTheTrainersFalse) {
  EXPECT_TRUE(job("--fsdp --fsdp_config {activation_checkpointing:true} --gradient_checkpointing false")
                  .model.gradient_checkpointing);
}

TEST_F(Keys, HybridShardingIsNamedAsIgnored) {
  for (const char* flags : {"--fsdp hybrid_shard", "--fsdp --fsdp_config {sharding_strategy:5}",
                            "--fsdp --fsdp_config {reshard_after_forward:'hybrid_shard'}"}) {
    EXPECT_TRUE(mentions(job(flags).notes, {"hybrid sharding is ignored"})) << flags;
  }
  EXPECT_TRUE(mentions(
      job("--deepspeed {communication_data_type:'bf16',zero_optimization:{mics_shard_size:2}}").notes,
      {"ignored", "communication_data_type", "mics_shard_size"}));
}

TEST_F(Keys, StandaloneIsThisNodeAlone) {
  const ClusterConfig alone = cluster("--standalone --nnodes 4 --node_rank 3 --master_addr far");
  EXPECT_EQ(std::tuple(alone.nnodes->max, alone.node_rank, alone.master.host),
            std::tuple(1, std::nullopt, "127.0.0.1"));
  EXPECT_EQ(cluster("--standalone false --nnodes 4").nnodes->max, 4);
  EXPECT_TRUE(refused("--standalone --agents a", {"--standalone", "this node alone", "--agents"}));
}

TEST_F(Keys, RunsFlagsAreReadAsTrainsAre) {
  std::vector<std::string> ignored;
  Settings settings = read_run_flags({{"num_nodes", "2:3"},
                                      {"rdzv_endpoint", ":7"},
                                      {"no_ssh", "1"},
                                      {"tee", "3"},
                                      {"module", "1"},
                                      {"rdzv_conf", "timeout=0, is_host=1,read_timeout=5,protocol=x"}},
                                     ignored);
  const ClusterConfig run = cluster_of(settings);
  EXPECT_EQ(std::tuple(run.nnodes->max, run.master.port, run.no_ssh, run.join_timeout_seconds, run.is_host),
            std::tuple(3, 7, true, 0, true));
  EXPECT_EQ(ignored, split("protocol in --rdzv_conf, read_timeout in --rdzv_conf", ","));
}

TEST_F(Keys, TheLaunchersFlagsAreHonouredIgnoredOrRefused) {
  const ClusterConfig met = cluster("--rdzv-conf timeout=9,last_call_timeout=2,is_host=1,read_timeout=5");
  EXPECT_EQ(std::tuple(met.join_timeout_seconds, met.last_call_seconds, met.is_host), std::tuple(9, 2, true));
  EXPECT_EQ(cluster("--rdzv_conf timeout=9,join_timeout=7,is_host=0").join_timeout_seconds, 7);
  EXPECT_EQ(cluster("--rdzv_conf is_host=false").is_host, false);
  const ClusterConfig elastic =
      cluster("--elastic_training --min_elastic_nodes 2 --max_elastic_nodes 5 -e b");
  EXPECT_EQ(std::tuple(elastic.nnodes->min, elastic.nnodes->max, elastic.exclude), std::tuple(2, 5, "b"));

  const LaunchConfig cores = job("--nproc_per_node cpu").launch;
  EXPECT_EQ(std::tuple(cores.nproc_per_node, cores.device), std::tuple(usable_cores(), DeviceChoice::kCpu));
  EXPECT_EQ(job("--num_accelerators 3").launch.nproc_per_node, 3);

  const Job ignoring = job("--bf16 -t 3 -r 0:1,1:3 --log-dir logs --monitor_interval=5 --no_local_rank -q");
  EXPECT_EQ(ignoring.engine.precision, Precision::kBf16);
  EXPECT_TRUE(mentions(ignoring.notes, {"ignored", "tee", "redirects", "log_dir", "monitor_interval",
                                        "no_local_rank", "quiet"}));

  EXPECT_TRUE(refused("-m package.train", {"--module", "shardrun run"}));
  EXPECT_TRUE(refused("--no_python", {"--no_python", "shardrun run"}));
  EXPECT_TRUE(refused("--autotuning tune", {"not supported"}));
  EXPECT_TRUE(refused("--rdzv_backend etcd", {"etcd", "not supported"}));
  EXPECT_TRUE(refused("--signals_to_handle SIGTERM,SIGWINCH", {"SIGWINCH", "SIGUSR1"}));
  EXPECT_TRUE(refused("--min_elastic_nodes 2", {"max_elastic_nodes"}));
}

}  // namespace
}  // namespace shardrun::config
