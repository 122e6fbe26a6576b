#include <cstdlib>
#include <random>

#include "runtime/base/files.h"
#include "runtime/config/help.h"
#include "runtime/config/syntax.h"
#include "tests/config/fixture.h"
#include "tests/config/keys_page.h"

namespace shardrun::config {
namespace {

class JobFile : public JobFixture {};

TEST_F(JobFile, HasTheTrainersDefaults) {
  const Job plain = job();
  EXPECT_EQ(plain.model.name_or_path, "gpt2");
  EXPECT_FALSE(plain.task);
  EXPECT_EQ(plain.batch.micro, 8);
  EXPECT_EQ(plain.batch.global, 16);
  EXPECT_EQ(plain.engine.zero.stage, 2);
  EXPECT_EQ(plain.engine.precision, Precision::kFp32);
  EXPECT_EQ(plain.engine.optimizer.learning_rate, 5e-5);
  EXPECT_EQ(plain.engine.max_grad_norm, 1);
  EXPECT_EQ(std::get<TrainerSchedule>(plain.schedule).decay, Decay::kLinear);
  EXPECT_FALSE(plain.decay_all_parameters);
  EXPECT_TRUE(plain.notes.empty());
  EXPECT_EQ(job("--output_dir None").output_dir, std::filesystem::current_path() / "trainer_output");
}

TEST_F(JobFile, ChoicesReachTheirEnumerators) {
  EXPECT_EQ(job("--task classification").task, Task::kClassification);
  EXPECT_EQ(job("--do_regression").task, Task::kRegression);
  EXPECT_EQ(job("--task causal_lm").task, Task::kCausalLm);
  EXPECT_EQ(job("--task masked_lm").task, Task::kMaskedLm);
  EXPECT_EQ(job("--no_cuda").launch.device, DeviceChoice::kCpu);
  EXPECT_EQ(job("--nproc_per_node gpu").launch.device, DeviceChoice::kCuda);
  EXPECT_EQ(job("--collectives nccl").launch.collectives, Transport::kNccl);
  EXPECT_EQ(job("--collectives gloo").launch.collectives, Transport::kGloo);
  EXPECT_EQ(job("--collectives shm").launch.collectives, Transport::kShm);
  EXPECT_EQ(job("--evaluation_strategy epoch").eval_strategy, Interval::kEpoch);
  EXPECT_EQ(job("--export_dtype bfloat16").export_dtype, Precision::kBf16);
  EXPECT_EQ(job("--export_dtype fp16").export_dtype, Precision::kFp16);
}

TEST_F(JobFile, FlagsTakeEveryFormAndWin) {
  write_job(
      "learning_rate: 0.1, bf16: true, seed: 1, keep_linebreaks: true, deepspeed: 'missing.json', "
      "warmup_steps: 7");
  const Job flagged =
      job("--learning-rate=0.2 --no_bf16 --fp16 --seed 2 --seed 3 --keep_linebreaks False --deepspeed= "
          "--max_steps -1 --text_column_names a,b --warmup_ratio 0 --nproc-per-node 3");
  EXPECT_EQ(flagged.engine.optimizer.learning_rate, 0.2);
  EXPECT_EQ(flagged.engine.precision, Precision::kFp16);
  EXPECT_EQ(flagged.data.seed, 3);
  EXPECT_EQ(flagged.data.keep_linebreaks, false);
  EXPECT_EQ(flagged.data.text_column_names, (std::vector<std::string>{"a", "b"}));
  EXPECT_EQ(std::get<TrainerSchedule>(flagged.schedule).warmup_steps, 0);
  EXPECT_EQ(flagged.launch.nproc_per_node, 3);
  EXPECT_EQ(resolve(read_job({"--deepspeed=", "--bf16", path("job.json")}), {}).seed, 1);
}

TEST_F(JobFile, PathsStartAtTheFileThatHoldsThem) {
  folder_.write("model/config.json", "{}");
  write_job("config_name: './model/', tokenizer_name: 'org/name', cache_dir: 'model/../cache'");
  const Job found = job("--output_dir here");
  EXPECT_EQ(found.data.train_file, path("rows.txt"));
  EXPECT_EQ(found.model.config_name, path("model"));
  EXPECT_EQ(found.model.tokenizer_name, "org/name");
  EXPECT_EQ(found.model.cache_dir, path("cache"));
  EXPECT_EQ(found.output_dir, std::filesystem::current_path() / "here");
}

TEST_F(JobFile, ResolvingReadsNoFileAgain) {
  folder_.write("ds.json", "{zero_optimization: {stage: 3}}");
  const JobSource packed = source("--deepspeed " + path("ds.json"));
  std::filesystem::remove_all(folder_.path());
  EXPECT_EQ(resolve(packed, {}).engine.zero.stage, 3);
}

TEST_F(JobFile, BadInputIsNamed) {
  EXPECT_TRUE(refused("--learning_rte 1", {"--learning_rte", "--learning_rate"}));
  EXPECT_TRUE(refused("--learning_rate fast", {"--learning_rate", "fast", "a number"}));
  EXPECT_TRUE(refused("--learning_rate nan", {"nan"}));
  EXPECT_TRUE(refused("--learning_rate", {"needs a value"}));
  EXPECT_TRUE(refused("--zero_stage 4", {"--zero_stage is", "4", "0 to 3"}));
  EXPECT_TRUE(refused("--per_device_train_batch_size 1.5", {"1.5", "an integer"}));
  EXPECT_TRUE(refused("--adam_beta2 1", {"below 1"}));
  EXPECT_TRUE(refused("--bf16 maybe", {"true or false"}));
  EXPECT_TRUE(refused("--bf16 --fp16", {"--bf16", "--fp16"}));
  EXPECT_TRUE(refused("--task causal", {"causal", "nearest is causal_lm"}));
  EXPECT_TRUE(refused("--save_steps 2.5", {"--save_steps is 2.5"}));
  EXPECT_TRUE(refused("--nproc_per_node 0", {"--nproc_per_node is 0"}));
  EXPECT_TRUE(refused("--use_cpu --device cuda", {"--use_cpu", "--device is cuda"}));
  EXPECT_TRUE(refused("--offload_param cpu", {"needs stage 3"}));
  EXPECT_TRUE(refused("--offload_optimizer nvme", {"nvme_path"}));
  EXPECT_TRUE(refused("--validation_file gone.csv", {"gone.csv", "does not exist"}));
  EXPECT_TRUE(refused("--model_name_or_path ./gone", {"./gone", "does not exist"}));
  EXPECT_TRUE(refused("--model_name_or_path None", {"no model_name_or_path"}));
  EXPECT_TRUE(refused("--no_do_train", {"nothing to train"}));
  EXPECT_TRUE(refused("--output_dir " + path("rows.txt"), {"is a file"}));
  EXPECT_TRUE(refused("--label_column_name \xFF", {"UTF-8"}));
  EXPECT_TRUE(refused("other.json", {"other.json", "one job file"}));
  write_job("eval_strategy: 'no', evaluation_strategy: 'steps'");
  EXPECT_TRUE(refused("", {"eval_strategy in job.json", "evaluation_strategy in job.json"}));
  write_job("zero_optimization: {stage: 3}");
  EXPECT_TRUE(refused("", {"zero_optimization", "--deepspeed"}));
}

TEST_F(JobFile, UnsupportedKeysAreRefusedUnlessNeutral) {
  EXPECT_TRUE(job("--label_smoothing_factor 0.0 --nnodes 1 --push_to_hub False --no_auto_find_batch_size")
                  .notes.empty());
  for (const std::string flag : {"--label_smoothing_factor 0.1", "--auto_find_batch_size",
                                 "--optim adafactor", "--lr_scheduler_type greedy"}) {
    EXPECT_TRUE(refused(flag, {split(flag)[0], "not supported"}));
  }
}

TEST_F(JobFile, TheBestModelIsChosenAsTheTrainerChoosesIt) {
  const auto criterion = [&](const std::string& flags) {
    const BestConfig best = job("--eval_strategy epoch --save_strategy epoch " + flags).best;
    return (best.greater_is_better ? "+" : "-") + best.metric;
  };
  EXPECT_EQ(criterion("--greater_is_better false"), "-");
  EXPECT_EQ(criterion("--load_best_model_at_end"), "-eval_loss");
  EXPECT_EQ(criterion("--metric_for_best_model f1"), "+eval_f1");
  EXPECT_EQ(criterion("--metric_for_best_model eval_f1 --greater_is_better false"), "-eval_f1");
  EXPECT_EQ(criterion("--metric_for_best_model mse"), "-eval_mse");
  EXPECT_EQ(criterion("--metric_for_best_model eval_perplexity"), "-perplexity");

  const std::string by_steps = "--load_best_model_at_end --eval_strategy steps ";
  for (const char* flags : {"--save_steps 20 --eval_steps 10", "--save_steps 0.3 --eval_steps 0.1",
                            "--save_strategy best --eval_steps 7"}) {
    EXPECT_TRUE(job(by_steps + flags).best.load_at_end) << flags;
  }
  EXPECT_TRUE(refused(by_steps + "--save_steps 10 --eval_steps 20", {"(10)", "multiple", "(20)"}));
  EXPECT_TRUE(refused(by_steps + "--logging_steps 300", {"(500)", "multiple", "(300)"}));
  EXPECT_TRUE(refused(by_steps + "--eval_steps 0.5", {"both as fractions"}));
  EXPECT_TRUE(refused("--load_best_model_at_end", {"eval_strategy is no", "save_strategy is steps"}));
  EXPECT_TRUE(refused("--save_strategy best --eval_strategy epoch", {"needs metric_for_best_model"}));

  const Job idle = job("--load_best_model_at_end --save_strategy no");
  EXPECT_FALSE(idle.best.load_at_end);
  EXPECT_EQ(idle.notes,
            std::vector<std::string>{"no best checkpoint is chosen, because eval_strategy is no"});
}

TEST_F(JobFile, HarmlessKeysShareOneLineAndKeepNoValue) {
  const std::string flags = "--debug underflow_overflow tpu_metrics_debug --torch_compile --token hf_secret";
  ASSERT_EQ(job(flags).notes.size(), 1);
  EXPECT_TRUE(mentions(job(flags).notes, {"debug", "torch_compile", "token"}));
  EXPECT_EQ(source(flags).json.find("hf_secret"), std::string::npos);
}

TEST_F(JobFile, Tf32AndFullDeterminismAreOffUnlessAskedFor) {
  EXPECT_FALSE(job().tf32 || job().full_determinism);
  EXPECT_TRUE(job("--tf32").tf32 && !job("--tf32").full_determinism);
  EXPECT_TRUE(job("--full_determinism true").full_determinism);
  EXPECT_TRUE(job("--tf32 --full_determinism").notes.empty());
}

TEST_F(JobFile, RowsAreHeldOutOnlyWhenEvaluationIsAskedFor) {
  EXPECT_EQ(job().data.validation_split_percentage, 0);
  EXPECT_EQ(job("--do_eval").data.validation_split_percentage, 5);
  EXPECT_EQ(job("--validation_split_percentage 10").data.validation_split_percentage, 10);
  write_job("validation_file: 'rows.txt'");
  EXPECT_EQ(job("--no_do_eval").data.validation_file, "");
  EXPECT_EQ(job("--eval_strategy steps --logging_steps 20").eval_steps, 20);
}

TEST_F(JobFile, SavesByTheClockUnlessSavingIsOff) {
  EXPECT_EQ(job().save.seconds, 540);
  EXPECT_EQ(job("--save_strategy no").save.seconds, 0);
  EXPECT_EQ(job("--resume_from_checkpoint").save.resume_from, "");
}

TEST_F(JobFile, OptimizersHaveTheTrainersSettings) {
  const OptimizerConfig sgd = job("--optim sgd --optim_args momentum=0.9,nesterov=true").engine.optimizer;
  EXPECT_EQ(sgd.kind, OptimizerKind::kSgd);
  EXPECT_EQ(sgd.momentum, 0.9);
  EXPECT_TRUE(sgd.nesterov);
  EXPECT_EQ(job("--optim adagrad --adam_epsilon 1e-3").engine.optimizer.epsilon, 1e-10);
  EXPECT_EQ(job("--optim paged_lion_32bit").engine.optimizer.kind, OptimizerKind::kLion);
  EXPECT_TRUE(refused("--optim_args momentum=0.9", {"momentum", "adamw_torch"}));
  EXPECT_TRUE(refused("--optim sgd --optim_args nesterov=true", {"momentum"}));
  EXPECT_TRUE(refused("--lr_scheduler_kwargs {power:2}", {"power", "linear"}));
}

TEST_F(JobFile, AnyGlobalBatchFitsAnyWorldSize) {
  facts_.world_size = 3;
  const Job odd = job("--global_batch_size 50 --per_device_train_batch_size 4");
  EXPECT_EQ(odd.batch.global, 50);
  EXPECT_EQ(odd.batch.micro, 4);
  EXPECT_EQ(setting(odd, "gradient_accumulation_steps").value, "5");
  facts_.resumed_global_batch = 16;
  EXPECT_EQ(job().batch.global, 16);
  EXPECT_TRUE(mentions(job().notes, {"keeping the run's global batch", "16", "24"}));
}

TEST_F(JobFile, FsdpAndFairScaleModesChooseTheStage) {
  const std::vector<std::pair<std::string, int>> cases = {
      {"--fsdp", 3},
      {"--fsdp full_shard auto_wrap", 3},
      {"--fsdp shard_grad_op", 2},
      {"--fsdp no_shard", 0},
      {"--fsdp --fsdp_config {fsdp_reshard_after_forward:false}", 2},
      {"--fsdp False --zero_stage 1", 1},
      {"--sharded_ddp", 2},
      {"--sharded_ddp simple", 2},
      {"--sharded_ddp zero_dp_2", 2},
      {"--sharded_ddp zero_dp_3", 3}};
  for (const auto& [flags, stage] : cases) EXPECT_EQ(job(flags).engine.zero.stage, stage) << flags;
  write_job("sharded_ddp: 'zero_dp_3 offload'");
  EXPECT_EQ(job().engine.zero.offload_param, Offload::kCpu);
  EXPECT_EQ(job("--sharded_ddp zero_dp_2 offload").engine.zero.offload_param, Offload::kNone);
  EXPECT_EQ(job("--sharded_ddp zero_dp_2 offload").engine.zero.offload_optimizer, Offload::kCpu);
  EXPECT_TRUE(refused("--zero_stage 1", {"--zero_stage is 1", "sharded_ddp in job.json"}));
  EXPECT_TRUE(refused("--sharded_ddp zero_dp_2 zero_dp_3", {"keep one"}));
}

class Syntax : public JobFixture {
 protected:
  std::uint64_t seed_in(const std::string& content) {
    folder_.write("job.json", content);
    return job("--model_name_or_path gpt2 --train_file /dev/null").seed;
  }

  testing::AssertionResult rejects(const std::string& content,
                                   std::initializer_list<std::string_view> words) {
    folder_.write("job.json", content);
    return refused("", words);
  }
};

TEST_F(Syntax, IsLenient) {
  for (const std::string content :
       {"\xEF\xBB\xBF{\"seed\": 70}", "{\"seed\": 7e1,}", "{'seed': '70'}", "seed: 70",
        "{\r\nseed: 70.0 # why\r\nbf16: True\r\n}", "{\rseed: 70 // why\r}",
        "/* a */ {/* b */ seed /* c */ : /* d */ 70 /* e */}", "{\"_comment\": 1, seed: 70, data_seed: null}",
        "{\n optim: sgd\n seed: 70\n}", "{optim: ' sgd ', seed: 70}", "# caf\xE9\n{seed: 70}"}) {
    EXPECT_EQ(seed_in(content), 70) << content;
  }
  using namespace std::string_literals;
  EXPECT_EQ(seed_in("\xFF\xFEs\0e\0e\0d\0:\0007\0"s), 7);
  EXPECT_EQ(seed_in("\xFE\xFF\0s\0e\0e\0d\0:\0007"s), 7);
}

TEST_F(Syntax, KeepsQuotedTextAsItIs) {
  write_job(
      R"(label_column_name: "#1 //\u00e9 \"'", text_column_delimiter: '"\'\n', text_column_names: ["a, b"])");
  EXPECT_EQ(job().data.label_column_name, "#1 //é \"'");
  EXPECT_EQ(job().data.text_column_delimiter, "\"'\n");
  EXPECT_EQ(job().data.text_column_names, std::vector<std::string>{"a, b"});
}

TEST_F(Syntax, NamesTheLineOfAMistake) {
  EXPECT_TRUE(rejects("{\nseed: 1,\nseed: 2}", {"line 3", "seed", "twice"}));
  EXPECT_TRUE(rejects("{\noutput_dir: out,\n}", {"line 2", "quotes"}));
  EXPECT_TRUE(rejects("{\noutput_dir: out # why\n}", {"line 2", "quotes"}));
  EXPECT_TRUE(rejects("{\"learning_rate\": 0,001}", {"line 1", "colon"}));
  EXPECT_TRUE(rejects("{\"seed\": 1", {"}", "ends"}));
  EXPECT_TRUE(rejects("{} {}", {"more text"}));
  EXPECT_TRUE(rejects("{“seed”: 1}", {"typographic"}));
  EXPECT_TRUE(rejects(R"({"output_dir": "C:\out"})", {"backslash"}));
  EXPECT_TRUE(rejects("[]", {"one object"}));
  EXPECT_TRUE(rejects(std::string("\xFF\xFE{\0\n\0\0\xD8}\0", 10), {"line 2", "UTF-16"}));
  EXPECT_TRUE(rejects("", {"empty"}));
  EXPECT_TRUE(rejects("```json\n{}\n```", {"Markdown fence"}));
}

TEST_F(Syntax, HasLimits) {
  EXPECT_TRUE(rejects("{a:" + std::string(100'000, '['), {"nested"}));
  EXPECT_TRUE(rejects(std::string(kMaxFileBytes + 1, ' '), {"1 MiB"}));
  EXPECT_TRUE(refused("--deepspeed /dev/zero", {"1 MiB"}));
}

TEST(DamagedText, IsReadOrRefusedButNeverCrashes) {
  const std::string whole =
      R"({"fp16": {"enabled": true, "hysteresis": 2}, train_batch_size: 1e1, /* c */ "optimizer":
    {"type": 'Adam', "params": {"betas": [0.9, 0.99], "lr": "auto"}}, "zero_optimization": {"stage": 3}} # d)";
  constexpr std::string_view kLetters = "{}[]\"'\\,:#/*\n -e.019a\xFF";
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure has to repeat.
  int accepted = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string text = whole;
    for (auto edits = 1 + random() % 3; edits > 0; --edits) {
      text.replace(1 + random() % (text.size() - 1), random() % 3, random() % 2,
                   kLetters[random() % kLetters.size()]);
    }
    if (trial % 4 == 0) text.resize(1 + random() % text.size());
    try {
      resolve_deepspeed(text, {});
      ++accepted;
    } catch (const InputError& error) {
      EXPECT_STRNE(error.what(), "");
    }
  }
  EXPECT_GT(accepted, 100);
  EXPECT_LT(accepted, 1900);
}

TEST(Reference, ThePageIsCurrent) {
  if (std::getenv("SHARDRUN_UPDATE_DOCS") != nullptr) write_file_atomically("docs/keys.md", key_reference());
  EXPECT_TRUE(read_file("docs/keys.md") == key_reference()) << "run this test with SHARDRUN_UPDATE_DOCS=1";
}

TEST(Reference, HelpListsTheHonouredKeysOnly) {
  EXPECT_NE(job_keys_help(80).find("--learning_rate"), std::string::npos);
  EXPECT_EQ(job_keys_help(80).find("--disable_tqdm"), std::string::npos);
}

}  // namespace
}  // namespace shardrun::config
