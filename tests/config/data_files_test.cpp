#include "tests/config/fixture.h"

namespace shardrun::config {
namespace {

using Names = std::vector<std::string>;

class DataFileNames : public JobFixture {
 protected:
  DataFileNames() {
    for (const char* name : {"d[1]/b.csv", "d[1]/a.csv", "d[1]/.c.csv", "d[1]/e/f/g.csv", "h,i.csv"}) {
      folder_.write(name, "text");
    }
  }

  Names names(const DataFiles& files) const {
    Names result;
    for (const auto& file : files.paths) result.push_back(file.lexically_relative(folder_.path()));
    return result;
  }

  Names named_by(const std::string& value) {
    write_job("validation_file: " + value);
    return names(job().data.validation_file);
  }
};

TEST_F(DataFileNames, PatternsAreSortedAndListsKeepTheirOrder) {
  EXPECT_EQ(named_by("'d[1]/*.csv'"), (Names{"d[1]/a.csv", "d[1]/b.csv"}));
  EXPECT_EQ(named_by("'**/[bg].csv'"), (Names{"d[1]/b.csv", "d[1]/e/f/g.csv"}));
  EXPECT_EQ(named_by("'d*/e/**'"), (Names{"d[1]/e/f/g.csv"}));
  EXPECT_EQ(named_by("['rows.txt', '*/?.csv']"), (Names{"rows.txt", "d[1]/a.csv", "d[1]/b.csv"}));
  EXPECT_EQ(named_by("'rows.txt,d[1]/a.csv'"), (Names{"rows.txt", "d[1]/a.csv"}));
  EXPECT_EQ(named_by("'h,i.csv'"), (Names{"h,i.csv"}));
}

TEST_F(DataFileNames, AFlagTakesWhatTheShellExpanded) {
  const std::string a = path("d[1]/a.csv");
  const std::string b = path("d[1]/b.csv");
  const Names both{"d[1]/b.csv", "d[1]/a.csv"};
  EXPECT_EQ(names(job("--test_file " + b + " " + a + " --seed 1").data.test_file), both);
  EXPECT_EQ(names(resolve(read_job({"--train_file", b, a, path("job.json")}), facts_).data.train_file), both);
}

TEST_F(DataFileNames, EveryItemMustNameAFile) {
  write_job("validation_file: ['rows.txt', '*.parquet']");
  EXPECT_TRUE(refused("", {"*.parquet", "matches no file"}));
  write_job("test_file: 'd[1]'");
  EXPECT_TRUE(refused("", {"is a folder", "pattern"}));
  write_job("test_file: ['rows.txt', 1]");
  EXPECT_TRUE(refused("", {"test_file", "a list of them"}));
  write_job("do_predict: true");
  EXPECT_TRUE(refused("", {"do_predict", "no test_file"}));
}

using DataKeys = JobFixture;

TEST_F(DataKeys, TheKeysOfAScriptChooseItsTask) {
  const Job summaries = job("--text_column a --summary_column b --max_source_length 9 --lang de_DE");
  EXPECT_EQ(summaries.task, Task::kSeq2Seq);
  EXPECT_EQ(summaries.data.text_column_names, Names{"a"});
  EXPECT_EQ(summaries.data.label_column_name, "b");
  EXPECT_EQ(summaries.data.max_seq_length, 9);
  EXPECT_EQ(summaries.data.seq2seq.target_lang, "de_DE");
  EXPECT_EQ(job("--generation_num_beams 3").data.seq2seq.num_beams, 3);
  EXPECT_EQ(job("--label_all_tokens").task, Task::kTokenClassification);
  EXPECT_EQ(job("--task_name pos").task, Task::kTokenClassification);
  EXPECT_FALSE(job("--predict_with_generate false").task);
  EXPECT_TRUE(refused("--task causal_lm --predict_with_generate", {"predict_with_generate", "for seq2seq"}));
}

TEST_F(DataKeys, EvaluationOrPredictionWithoutDoTrainDoesNotTrain) {
  write_job("test_file: 'rows.txt'");
  for (const char* flags : {"--do_eval", "--do_predict", "--do_eval --eval_strategy steps"}) {
    EXPECT_TRUE(job(flags).data.train_file.empty()) << flags;
    EXPECT_EQ(job(flags).data.idle_train_file, path("rows.txt")) << flags;
    EXPECT_TRUE(mentions(job(flags).notes, {"nothing is trained"})) << flags;
  }
  for (const char* flags : {"", "--do_train --do_eval", "--no_do_eval", "--eval_strategy steps"}) {
    EXPECT_EQ(job(flags).data.train_file, path("rows.txt")) << flags;
  }
}

TEST_F(DataKeys, AKeyOfOneTaskChoosesItAndIsRefusedBesideAnother) {
  EXPECT_EQ(job("--mlm_probability 0.15").task, Task::kMaskedLm);
  EXPECT_EQ(job("--completion_only_loss false").task, Task::kCausalLm);
  EXPECT_EQ(job("--block_size 8").data.language_key, "--block_size is 8");
  EXPECT_EQ(job("--max_seq_length 8").data.language_key, "");
  EXPECT_EQ(job("--task regression --line_by_line false --mlm_probability 0.15").task, Task::kRegression);
  EXPECT_TRUE(refused("--task classification --block_size 8", {"--block_size is 8", "--task"}));
  EXPECT_TRUE(refused("--do_regression --line_by_line", {"--line_by_line", "--do_regression"}));
  EXPECT_TRUE(refused("--task causal_lm --mlm_probability 0.3", {"--mlm_probability", "masked_lm"}));
  EXPECT_TRUE(refused("--task regression --do_regression false", {"--task", "--do_regression"}));
  EXPECT_TRUE(refused("--block_size 8 --max_seq_length 9", {"--block_size is 8", "--max_seq_length is 9"}));
}

TEST_F(DataKeys, ASwitchAtItsDefaultDoesNotDecideTheTask) {
  const DataConfig data = job("--line_by_line false").data;
  EXPECT_EQ(data.language_key, "");
  EXPECT_EQ(data.default_language_key, "--line_by_line is false");
  EXPECT_EQ(job("--line_by_line false --keep_linebreaks false").data.language_key,
            "--keep_linebreaks is false");
  EXPECT_EQ(data.completion_only_loss, std::nullopt);
  EXPECT_EQ(job("--completion_only_loss").data.completion_only_loss, true);
}

TEST_F(DataKeys, KeysWithNothingToActOnAreNamed) {
  const std::string limits = "--max_eval_samples 3 --max_predict_samples 3";
  EXPECT_TRUE(mentions(job(limits).notes, {"without effect", "--max_eval_samples", "--max_predict_samples"}));
  EXPECT_TRUE(mentions(job("--bf16_full_eval").notes, {"--bf16_full_eval", "no effect"}));
  EXPECT_TRUE(mentions(job("--optim_args weight_decay=0.1").notes, {"ignored", "optim_args.weight_decay"}));
  write_job("test_file: 'rows.txt', eval_strategy: 'epoch'");
  EXPECT_EQ(job(limits).notes, Names());
}

TEST_F(DataKeys, ShuffleSeedCountsWhereItDoesInTheScript) {
  EXPECT_EQ(job("--shuffle_seed 1").data.seed, 42);
  EXPECT_EQ(job("--shuffle_train_dataset --shuffle_seed 42").data.seed, 42);
  EXPECT_NE(job("--shuffle_train_dataset --shuffle_seed 1").data.seed,
            job("--shuffle_train_dataset --shuffle_seed 2").data.seed);
}

TEST_F(DataKeys, DtypeIsThePrecisionUnlessAnotherKeyChoosesOne) {
  EXPECT_EQ(job("--torch_dtype bfloat16").engine.precision, Precision::kBf16);
  EXPECT_EQ(job("--dtype float16").engine.precision, Precision::kFp16);
  EXPECT_EQ(job("--dtype float16 --bf16").engine.precision, Precision::kBf16);
  EXPECT_EQ(job("--dtype auto").engine.precision, Precision::kFp32);
  EXPECT_EQ(job("--dtype bfloat16 --fp16 false").engine.precision, Precision::kBf16);
  for (const char* flags :
       {"--dtype bfloat16 --bf16 false", "--dtype bfloat16 --deepspeed {bf16:{enabled:false}}"}) {
    EXPECT_EQ(job(flags).engine.precision, Precision::kFp32) << flags;
    EXPECT_TRUE(mentions(job(flags).notes, {"--dtype", "no effect", "bf16"})) << flags;
  }
  EXPECT_TRUE(refused("--dtype int8", {"int8"}));
}

}  // namespace
}  // namespace shardrun::config
