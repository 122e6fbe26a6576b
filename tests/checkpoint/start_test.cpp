#include <cmath>

#include "runtime/checkpoint/checksum.h"
#include "tests/checkpoint/fake_run.h"
#include "tests/support/temp_folder.h"

namespace shardrun::checkpoint::fake {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

class StartTest : public testing::Test {
 protected:
  void change(const fs::path& name, const std::function<void(std::string&)>& edit) const {
    std::string content = read_file(out_ / name);
    edit(content);
    folder_.write(name, content);
  }

  const test::TempFolder folder_;
  const fs::path out_ = folder_.path();
};

TEST(Checksum, IsXxh3) { EXPECT_EQ(checksum_of(""), "2d06800538d394c2"); }

TEST(Format, VersionOneStaysReadable) {
  Group alone;
  const auto reader = open_newest("tests/checkpoint/version-1", alone, ignore_progress, {});
  const Manifest& manifest = reader->manifest();
  EXPECT_EQ(manifest.step, 7);
  EXPECT_EQ(manifest.global_batch, 12);
  EXPECT_EQ(manifest.applied_steps, 6);
  EXPECT_EQ(manifest.skipped_steps, 1);
  EXPECT_THAT(manifest.loss_scale.value(), testing::FieldsAre(32768, 2, 5));
  EXPECT_EQ(manifest.values.at("loss_sum"), 0.1 + 0.2);
  EXPECT_EQ(manifest.run.at("task"), "causal_lm");
  EXPECT_THAT(manifest.tensors.at(0),
              testing::FieldsAre(testing::FieldsAre("embedding.weight", ElementsAre(7, 5)), kSlots, 6));
  EXPECT_EQ(reader->attachments(), kAttachments);
  expect_state(*reader, owned_by(0, 1));
}

TEST_F(StartTest, AnyWorldSizeContinuesAnyOther) {
  std::int64_t step = 0;
  for (const int writers : {1, 2, 3, 5}) {
    save(out_, writers, {++step});
    for (const int readers : {1, 2, 3, 4}) {
      const Begun begun = begin(out_, readers);
      EXPECT_EQ(begun.step, step);
      EXPECT_THAT(begun.errors, all_succeed());
      EXPECT_EQ(begun.notes, "");
    }
  }
}

TEST_F(StartTest, KeepsFiguresThatJsonLacks) {
  Manifest manifest{.values = {{"nan", NAN}, {"low", -INFINITY}}};
  folder_.write(kManifestFile, to_text(manifest));
  manifest = read_manifest(out_);
  EXPECT_TRUE(std::isnan(manifest.values.at("nan")));
  EXPECT_EQ(manifest.values.at("low"), -INFINITY);
}

TEST_F(StartTest, AMissingFolderStartsAfresh) {
  const Begun begun = begin(out_ / "new");
  EXPECT_EQ(begun.step, 0);
  EXPECT_THAT(begun.errors, all_succeed());
}

TEST_F(StartTest, AnyDamageToAnyFileIsNamedAndTheStepCanBeSavedAgain) {
  const std::vector<std::function<void(const fs::path&)>> damages{
      [&](const fs::path& name) { fs::remove(out_ / name); },
      [&](const fs::path& name) { change(name, [](std::string& bytes) { bytes.pop_back(); }); },
      [&](const fs::path& name) { change(name, [](std::string& bytes) { bytes[bytes.size() - 3] ^= 1; }); }};
  save(out_, 3, {10, 20});
  for (const std::string& name : names_in(out_ / "checkpoint-20")) {
    for (const auto& damage : damages) {
      damage(fs::path("checkpoint-20") / name);
      const Begun begun = begin(out_);
      EXPECT_EQ(begun.step, 10);
      EXPECT_THAT(begun.notes, HasSubstr("checkpoint-20 is damaged: " + name));
      save(out_, 3, {20}, /*keep=*/2);
    }
  }
  EXPECT_EQ(begin(out_).step, 20);
  EXPECT_TRUE(fs::exists(out_ / "checkpoint-10"));
}

TEST_F(StartTest, EveryByteOfTheManifestIsChecked) {
  const std::string text = to_text(Manifest{.step = 3});
  for (std::size_t i = 0; i < text.size(); ++i) {
    std::string flipped = text;
    flipped[i] ^= 2;
    folder_.write(kManifestFile, flipped);
    EXPECT_THAT([&] { read_manifest(out_); }, testing::ThrowsMessage<Error>(HasSubstr("its checksum")));
  }
}

TEST_F(StartTest, NoGoodCheckpointFailsOnEveryRankAndChangesNothing) {
  save(out_, 2, {10});
  fs::copy(out_ / "checkpoint-10", out_ / "checkpoint-20");
  fs::create_directory(out_ / "checkpoint-30");
  fs::remove(out_ / "checkpoint-10" / shard_name(1, 2));
  EXPECT_THAT(
      begin(out_).errors,
      Each(AllOf(StartsWith("input: no checkpoint can be used"), HasSubstr("checkpoint-10 is damaged"),
                 HasSubstr("checkpoint-20 is damaged: it holds step 10"),
                 HasSubstr("checkpoint-30 is damaged: manifest.json is missing"))));
  EXPECT_THAT(names_in(out_), ElementsAre("checkpoint-10", "checkpoint-20", "checkpoint-30"));
}

TEST_F(StartTest, ANewerFormatIsRefusedNotSkipped) {
  save(out_, 1, {10, 20});
  change("checkpoint-20/manifest.json", [](std::string& text) {
    const std::string rest = "\"format\": \"shardrun-checkpoint\", \"version\": 2}\n";
    text = fmt::format("{{\"checksum\": \"{}\",\n{}", checksum_of(rest), rest);
  });
  EXPECT_THAT(begin(out_).errors,
              Each(AllOf(StartsWith("input"), HasSubstr("checkpoint-20 is in checkpoint format version 2"))));
}

TEST_F(StartTest, TheTrainersCheckpointsGoOnlyWhenOverwritten) {
  save(out_, 2, {10});
  folder_.write("checkpoint-500/trainer_state.json", "{}");
  folder_.write("checkpoint-best/notes.txt", "mine");
  EXPECT_THAT(begin(out_).errors, Each(HasSubstr("another trainer's checkpoints (checkpoint-500)")));
  EXPECT_THAT(names_in(out_), ElementsAre("checkpoint-10", "checkpoint-500", "checkpoint-best"));

  EXPECT_EQ(begin(out_, 2, {.overwrite = true}).step, 0);
  EXPECT_THAT(names_in(out_), ElementsAre("checkpoint-best"));
}

TEST_F(StartTest, ARestartDoesNotOverwriteItsOwnWork) {
  save(out_, 2, {10});
  EXPECT_EQ(begin(out_, 2, {.overwrite = true, .restarted = true}).step, 10);
}

TEST_F(StartTest, GoingBackSetsLaterCheckpointsAside) {
  save(out_, 2, {10, 20, 30});
  StartOptions options{.resume_from = out_ / "checkpoint-20" / ""};
  EXPECT_EQ(begin(out_, 2, options).step, 20);
  EXPECT_THAT(names_in(out_), ElementsAre("checkpoint-10", "checkpoint-20", "superseded-checkpoint-30"));

  save(out_, 2, {25}, /*keep=*/1);
  EXPECT_THAT(names_in(out_), ElementsAre("checkpoint-25", "superseded-checkpoint-30"));
  options.restarted = true;
  EXPECT_EQ(begin(out_, 2, options).step, 25);
}

TEST_F(StartTest, OverwritingSparesTheCheckpointToStartFrom) {
  save(out_, 2, {10, 20, 30});
  EXPECT_EQ(begin(out_, 2, {.resume_from = out_ / "checkpoint-20", .overwrite = true}).step, 20);
  EXPECT_THAT(names_in(out_), ElementsAre("checkpoint-20"));
}

TEST_F(StartTest, StartsFromAnotherFolderWithoutChangingIt) {
  save(out_ / "old", 2, {10, 20});
  fs::remove(out_ / "old/checkpoint-20/vocab.txt");
  for (const bool restarted : {false, true}) {
    EXPECT_EQ(begin(out_ / "new", 3, {.resume_from = out_ / "old", .restarted = restarted}).step, 10);
  }
  EXPECT_THAT(begin(out_ / "new", 2, {.resume_from = out_ / "old/checkpoint-20"}).errors,
              Each(HasSubstr("vocab.txt is missing")));
  EXPECT_THAT(begin(out_ / "new", 2, {.resume_from = out_ / "typo"}).errors,
              Each(HasSubstr("there is no folder")));
  EXPECT_THAT(names_in(out_ / "old"), ElementsAre("checkpoint-10", "checkpoint-20"));
}

TEST_F(StartTest, ATemporaryCheckpointLastsUntilTheNextAndDisplacesNone) {
  for (const std::int64_t keep : {0, 2}) {
    const fs::path out = out_ / std::to_string(keep);
    save(out, 2, {9, 10, 19, 20, 29, 39}, keep);
    EXPECT_THAT(names_in(out), ElementsAre("checkpoint-10", "checkpoint-20", "checkpoint-39"));
    save(out, 2, {49}, keep);
    EXPECT_THAT(names_in(out), ElementsAre("checkpoint-10", "checkpoint-20", "checkpoint-49"));
  }
}

TEST_F(StartTest, PruningDoesNotCountADamagedCheckpoint) {
  save(out_, 2, {10, 20});
  fs::resize_file(out_ / "checkpoint-20" / shard_name(0, 2), 5);
  save(out_, 2, {30}, /*keep=*/2);
  EXPECT_THAT(names_in(out_), ElementsAre("checkpoint-10", "checkpoint-20", "checkpoint-30"));
  save(out_, 2, {40}, /*keep=*/2);
  EXPECT_THAT(names_in(out_), ElementsAre("checkpoint-30", "checkpoint-40"));
}

}  // namespace
}  // namespace shardrun::checkpoint::fake
