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

}  // namespace
}  // namespace shardrun::config
