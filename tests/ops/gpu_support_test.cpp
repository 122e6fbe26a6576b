#include <fmt/format.h>
#include <gmock/gmock.h>

#include "runtime/ops/gpu.h"

namespace shardrun::ops {
namespace {

using testing::AllOf;
using testing::HasSubstr;

/// As torch.__config__.show() has them.
std::string config_with(std::initializer_list<int> binaries, int ptx = 0) {
  std::string text = "  - CUDA Runtime 13.0\n  - NVCC architecture flags: ";
  for (const int sm : binaries) text += fmt::format("-gencode;arch=compute_{0},code=sm_{0};", sm);
  if (ptx > 0) text += fmt::format("-gencode;arch=compute_{0},code=compute_{0}", ptx);
  return text + "\n  - CuDNN 91.9\n";
}

std::string problem_on(int major, int minor, std::string config) {
  return torch_problem({.torch_cuda_version = 13000,
                        .torch_sees_gpus = true,
                        .torch_config = std::move(config),
                        .driver_version = 13000,
                        .gpu = {.name = "Card", .major = major, .minor = minor}});
}

TEST(TorchOnGpu, ABinaryServesLaterGpusOfItsGenerationAndPtxAllLaterOnes) {
  EXPECT_EQ(problem_on(7, 5, config_with({75, 80})), "");
  EXPECT_EQ(problem_on(8, 9, config_with({75, 80})), "");
  EXPECT_EQ(problem_on(12, 1, config_with({100, 120})), "");
  EXPECT_EQ(problem_on(12, 0, config_with({80, 90}, 90)), "");
  EXPECT_NE(problem_on(8, 0, config_with({75, 86}, 86)), "");
  EXPECT_THAT(problem_on(12, 0, config_with({80, 90})), HasSubstr("a current PyTorch"));
}

TEST(TorchOnGpu, OneThatNamesNoArchitecturesIsTrusted) { EXPECT_EQ(problem_on(7, 0, "  - ROCm\n"), ""); }

TEST(TorchOnGpu, AV100NeedsAnOlderBuild) {
  EXPECT_THAT(problem_on(7, 0, config_with({75, 80, 86, 90, 100, 120}, 120)),
              AllOf(HasSubstr("no kernels for Card (compute capability 7.0), only for sm_75, sm_80,"),
                    HasSubstr("torch==2.10.0"), HasSubstr("cu126")));
}

TEST(TorchOnGpu, SoDoesADriverBeforeCuda13) {
  EXPECT_THAT(
      torch_problem({.torch_cuda_version = 13000, .driver_version = 12040, .gpu = {"Card", 9, 0}}),
      AllOf(HasSubstr("built for CUDA 13.0"), HasSubstr("up to CUDA 12.4"), HasSubstr("torch==2.10.0")));
}

}  // namespace
}  // namespace shardrun::ops
