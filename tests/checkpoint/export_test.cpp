#include <cmath>

#include "runtime/checkpoint/export_plan.h"
#include "runtime/checkpoint/safetensors.h"
#include "tests/checkpoint/fake_run.h"
#include "tests/support/temp_folder.h"

namespace shardrun::checkpoint::fake {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

void say_nothing(const std::string& /*line*/) {}

bool holds_masters(const fs::path& folder, std::int64_t step) {
  const ModelWeights weights(folder);
  return weights.tensors().size() == kParameters.size() &&
         std::ranges::all_of(kParameters, [&](const ParameterShape& parameter) {
           std::vector<float> read(parameter.numel());
           weights.read(parameter.name, 0, read);
           return weights.tensors().at(parameter.name).shape == parameter.shape &&
                  read == values(step, {parameter.name, kMasterSlot, 0, parameter.numel()});
         });
}

class Export : public testing::Test {
 protected:
  /// As the run of that name, whose claims are read anew.
  std::vector<std::string> run(const std::string& run_id, int world_size, std::int64_t step, Disk disk = {}) {
    const OutputFolder folder(out_, std::move(disk));
    return on_ranks(world_size, [&](Group& group) {
      FileClaims claims(root_.path(), run_id);
      export_model(folder, model_, owned_by(group.rank(), world_size), state_at(step), group, claims,
                   ignore_progress, say_nothing);
    });
  }

  const test::TempFolder root_;
  const fs::path out_ = root_.path() / "out";
  ModelExport model_{.parameters = kParameters, .attachments = kAttachments};
};

TEST_F(Export, RanksAndACheckpointGiveTheSameFolder) {
  ASSERT_THAT(run("a", 3, 10), all_succeed());
  EXPECT_TRUE(holds_masters(out_, 10));
  EXPECT_THAT(read_file(out_ / "config.json"),
              AllOf(HasSubstr(R"("dtype": "float32")"), HasSubstr(R"("torch_dtype": "float32")")));
  ASSERT_THAT(names_in(out_), ElementsAre("config.json", "model.safetensors", "vocab.txt"));

  save(root_.path(), 2, {10});
  const Reader checkpoint(root_.path() / "checkpoint-10");
  FileClaims none;
  Group alone;
  const ExportPart part = plan_export(checkpoint, {}, say_nothing).at(0);
  export_model(OutputFolder(root_.path() / "alone"), part.model, part.ranges, part.read, alone, none,
               ignore_progress, say_nothing);
  for (const std::string& name : names_in(out_)) {
    EXPECT_EQ(read_file(root_.path() / "alone" / name), read_file(out_ / name));
  }
}

TEST_F(Export, AFailureAtAnyChangeLeavesAWholeModel) {
  for (int point = 0;; ++point) {
    ASSERT_THAT(run("a", 1, 10), all_succeed());
    std::atomic<int> changes = 0;
    const auto errors = run("a", 2, 20, faulty_disk(point, changes, run_out_of_space));
    EXPECT_TRUE(holds_masters(out_, 10) || holds_masters(out_, 20));
    EXPECT_THAT(names_in(out_), ElementsAre("config.json", "model.safetensors", "vocab.txt"));
    if (changes <= point) break;
    EXPECT_THAT(errors, Contains(StartsWith("error: cannot write")));
  }
}

TEST_F(Export, RemovesItsOwnStaleFiles) {
  model_.attachments["additional_chat_templates/tools.jinja"] = "{{ tools }}";
  model_.attachments["tokenizer.json"] = "{}";
  ASSERT_THAT(run("a", 1, 10), all_succeed());
  EXPECT_EQ(read_file(out_ / "additional_chat_templates/tools.jinja"), "{{ tools }}");
  model_.attachments = kAttachments;
  ASSERT_THAT(run("a", 1, 20), all_succeed());
  EXPECT_THAT(names_in(out_), ElementsAre("config.json", "model.safetensors", "vocab.txt"));
}

TEST_F(Export, KeepsWhatIsNotItsOwnWhateverFails) {
  for (int point = 0;; ++point) {
    fs::remove_all(out_);
    ASSERT_THAT(run("a", 1, 10), all_succeed());
    root_.write("out/model-00001-of-00002.safetensors", "a shard");
    root_.write("out/notes.txt", "mine");
    std::atomic<int> changes = 0;
    run("b", 1, 20, faulty_disk(point, changes, run_out_of_space));
    EXPECT_TRUE(holds_masters(out_, 10) || holds_masters(out_ / "superseded-model", 10));
    if (changes <= point) break;
  }
  EXPECT_TRUE(holds_masters(out_, 20));
  EXPECT_THAT(names_in(out_),
              ElementsAre("config.json", "model.safetensors", "notes.txt", "superseded-model", "vocab.txt"));
  EXPECT_EQ(read_file(out_ / "superseded-model/model-00001-of-00002.safetensors"), "a shard");
}

TEST_F(Export, BareWeightsLeaveTheUsersConfigurationAlone) {
  root_.write("out/config.json", "{}");
  root_.write("out/pytorch_model.bin", "stale");
  EXPECT_THAT(files_in_the_way(out_, model_), ElementsAre("config.json", "pytorch_model.bin"));
  model_.attachments.clear();
  EXPECT_THAT(files_in_the_way(out_, model_), ElementsAre("pytorch_model.bin"));
}

TEST_F(Export, AClaimKnowsAFileByNameAndContent) {
  // Large enough to be sampled.
  fs::resize_file(root_.write("out/model.safetensors", "header"), 100 << 20);
  FileClaims(root_.path(), "a").add_written(out_, {"model.safetensors"});
  FileClaims(root_.path(), "b").add(Claim::kReplace, out_, {"model.safetensors"});
  EXPECT_EQ(FileClaims(root_.path(), "b").claim_on(out_, "model.safetensors"), Claim::kReplace);
  fs::rename(out_, root_.path() / "moved");
  const auto claim = [&](const char* run_id) {
    return FileClaims(root_.path(), run_id).claim_on(root_.path() / "moved", "model.safetensors");
  };
  EXPECT_EQ(claim("a"), Claim::kReplace);
  EXPECT_EQ(claim("b"), Claim::kNone);
  fs::resize_file(root_.write("moved/model.safetensors", "HEADER"), 100 << 20);
  EXPECT_EQ(claim("a"), Claim::kNone);
}

TEST(FloatRange, EndsWhereRoundingGivesInfinity) {
  for (const auto& [type, limit] :
       {std::pair(FloatType::kF16, 65520.0F), std::pair(FloatType::kBf16, 0x1.ffp127F)}) {
    for (const float value : {std::nextafter(limit, 0.0F), limit, -limit}) {
      std::array<std::byte, 2> bytes{};
      float back = 0;
      encode(type, {&value, 1}, bytes);
      decode(type, bytes, {&back, 1});
      EXPECT_EQ(std::isinf(back), std::abs(value) == limit);
      if (std::isinf(back)) {
        EXPECT_THROW(check_fit(type, {&value, 1}, "w"), RangeError);
      } else {
        EXPECT_NO_THROW(check_fit(type, {&value, 1}, "w"));
      }
    }
  }
}

}  // namespace
}  // namespace shardrun::checkpoint::fake
