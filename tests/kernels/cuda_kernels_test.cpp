#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include <gmock/gmock.h>

#include "kernels/cuda/module.h"
#include "kernels/optimizers/base/registry.h"
#include "tests/kernels/guarded_arrays.h"
#include "tests/kernels/on_host/blocks.h"
#include "tests/kernels/on_host/simulation.h"

// The CUDA kernels against the portable CPU kernels, which tests/ops compares with ATen. See Note [CUDA on
// the host].
namespace {

struct Access {
  void* stream;
  std::size_t bytes;
  bool write;
};

std::map<const void*, Access> reported;

}  // namespace

void shardrun_simulated_access(void* stream, const void* data, std::size_t bytes, bool write,
                               const char* /*what*/) {
  reported[data] = {stream, bytes, write};
}

namespace shardrun::kernels::cuda {
namespace {

using cpu::kPortable;
using test::GuardedArrays;
using Role = test::GuardedArray::Role;

constexpr Type kTypes[] = {Type::kFp32, Type::kBf16, Type::kFp16};
/// Around a pack and a block, and several blocks.
constexpr std::int64_t kNumels[] = {0, 1, 3, 4, 1023, 1024, 3001};
/// Rows and widths: unaligned rows, several packs for a thread, and more bands than a block has teams.
constexpr std::pair<std::int64_t, std::int64_t> kShapes[] = {
    {1, 1}, {37, 81}, {17, 768}, {3, 4100}, {530, 6}};
constexpr Dropout kDropout{.seed = 0x123456789, .threshold = 1 << (Dropout::kBits - 2), .scale = 4.0F / 3};

template <typename Visit>
void for_each_band(const Tokens& tokens, Visit visit) {
  for (std::int64_t row = 0; row < tokens.rows; row += tokens.band_rows()) {
    visit(cpu::Range{row, std::min(row + tokens.band_rows(), tokens.rows)});
  }
}

class CudaKernel : public testing::TestWithParam<on_host::Order> {
 protected:
  /// `run` makes a pass's arrays, and runs it on the GPU or else on the CPU. Outputs of fp32 may differ by
  /// `tolerance`; unless that is 0, those of 16 bits may also round differently.
  void compare(double tolerance, const std::function<void(GuardedArrays&, bool gpu)>& run) {
    on_host::set_order(GetParam());
    const auto guard = GetParam() == on_host::Order::kAscending ? test::Guard::kAfter : test::Guard::kBefore;
    GuardedArrays ours(guard);
    GuardedArrays reference(guard);
    reported.clear();
    run(ours, true);
    run(reference, false);
    for (std::size_t i = 0; i < ours.all().size(); ++i) {
      SCOPED_TRACE(testing::Message() << "array " << i << " of " << ours.all()[i].bytes.size() << " bytes");
      expect_reported(ours.all()[i]);
      expect_same(ours.all()[i], reference.all()[i], tolerance);
    }
    EXPECT_THAT(reported, testing::IsEmpty());
  }

  const Module& module = *shardrun_cuda_module();
  const Queue queue{.device = 0, .stream = reinterpret_cast<Stream>(this)};

 private:
  void expect_reported(const test::GuardedArray& array) {
    if (array.bytes.empty()) return;
    const auto access = reported.extract(array.bytes.data());
    ASSERT_FALSE(access.empty()) << "the simulated device was not told of it";
    EXPECT_THAT(access.mapped(),
                testing::FieldsAre(queue.stream, array.bytes.size(), array.role != Role::kInput));
  }

  static void expect_same(const test::GuardedArray& ours, const test::GuardedArray& reference,
                          double tolerance) {
    if (ours.role == Role::kInput) {
      EXPECT_TRUE(std::ranges::equal(ours.bytes, reference.bytes));
    }
    if (ours.role != Role::kOutput) return;
    const double last_place = ours.type == Type::kBf16 ? 0x1p-7 : ours.type == Type::kFp16 ? 0x1p-10 : 0;
    const double relative = ours.doubles ? 1e-12 : tolerance == 0 ? 0 : tolerance + last_place;
    const std::vector<double> found = ours.values();
    const std::vector<double> expected = reference.values();
    for (std::size_t i = 0; i < found.size(); ++i) {
      const bool close = std::abs(found[i] - expected[i]) <= tolerance + relative * std::abs(expected[i]);
      ASSERT_TRUE(close) << "element " << i << " is " << found[i] << ", not " << expected[i];
    }
  }
};

/// Sums of a row or a band in another order, in fp32.
constexpr double kReordering = 1e-5;

TEST_P(CudaKernel, Convert) {
  for (const std::int64_t numel : kNumels) {
    for (const Type from : kTypes) {
      for (const Type to : kTypes) {
        compare(0, [&](GuardedArrays& arrays, bool gpu) {
          const Convert pass{numel, arrays.input(numel, from), from, arrays.output(numel, to), to};
          if (!gpu) return kPortable.convert(pass, {0, numel});
          EXPECT_EQ(module.convert(queue, pass), kSuccess);
        });
      }
    }
  }
}

TEST_P(CudaKernel, FlatPassesLongerThanTheGrid) {
  on_host::set_order(GetParam());
  constexpr std::int64_t kNumel = kMaxBlocks * 1024 + 1027;
  std::vector<Bf16> from(kNumel);
  for (std::int64_t i = 0; i < kNumel; ++i) from[i].bits = 1 + i % 0x7001;
  std::vector<Bf16> to(kNumel);
  EXPECT_EQ(module.convert(queue, {kNumel, from.data(), Type::kBf16, to.data(), Type::kBf16}), kSuccess);
  EXPECT_EQ(std::memcmp(from.data(), to.data(), kNumel * sizeof(Bf16)), 0);
}

TEST_P(CudaKernel, Accumulate) {
  constexpr std::tuple<int, bool, bool> kCases[] = {{0, true, true},
                                                    {0, false, false},
                                                    {1, false, true},
                                                    {2, true, false},
                                                    {Accumulate::kMaxParts, true, true}};
  for (const std::int64_t numel : kNumels) {
    for (const Type type : kTypes) {
      for (const auto& [parts, onto_content, with_squares] : kCases) {
        Accumulate pass{.numel = numel, .part_count = parts, .part_type = type, .onto_content = onto_content};
        const bool squared = with_squares;
        compare(0, [&](GuardedArrays& arrays, bool gpu) {
          for (int part = 0; part < pass.part_count; ++part) pass.parts[part] = arrays.input(numel, type);
          pass.sum = pass.onto_content
                         ? arrays.random(pass.changes_sum() ? Role::kOutput : Role::kInput, numel)
                         : arrays.output(numel);
          double* squares = squared ? arrays.holding<double>(Role::kOutput, {0.5}) : nullptr;
          double* scratch = squared ? arrays.scratch<double>(kMaxBlocks) : nullptr;
          if (gpu) {
            EXPECT_EQ(module.accumulate(queue, pass, squares, scratch), kSuccess);
          } else if (const double sum = kPortable.accumulate(pass, {0, numel}, squared); squared) {
            *squares += sum;
          }
        });
      }
    }
  }
}

Update make_update(GuardedArrays& arrays, std::int64_t numel, const Rule& rule, Role role) {
  Update pass{.numel = numel,
              .rule = rule,
              .master = arrays.random(role, numel),
              .gradient = arrays.random(Role::kInput, numel)};
  for (int i = 0; i < rule.moment_count; ++i) pass.moments[i] = arrays.random(role, numel, /*positive=*/true);
  return pass;
}

TEST_P(CudaKernel, Update) {
  for (const std::int64_t numel : kNumels) {
    for (const Rule& rule : sample_rules()) {
      for (const Type type : kTypes) {
        compare(0, [&](GuardedArrays& arrays, bool gpu) {
          Update pass = make_update(arrays, numel, rule, Role::kOutput);
          pass.compute_type = type;
          if (numel != 1024) pass.compute = arrays.output(numel, type);
          if (!gpu) return kPortable.update(pass, {0, numel});
          EXPECT_EQ(module.update(queue, pass), kSuccess);
        });
      }
    }
  }
}

Rule sample_rule_of(std::string_view name) {
  return std::ranges::find(optimizers(), name, &Optimizer::name)
      ->rule([](auto) { return 0.3; }, {.gradient_scale = 0.3F});
}

TEST_P(CudaKernel, QuantisedUpdate) {
  for (const std::int64_t numel : kNumels) {
    for (const Type type : kTypes) {
      std::vector<QuantisedBlock> results[2];
      compare(0, [&](GuardedArrays& arrays, bool gpu) {
        const Update pass{.numel = numel,
                          .rule = sample_rule_of("Adam8bit"),
                          .master = arrays.random(Role::kOutput, numel),
                          .gradient = arrays.random(Role::kInput, numel),
                          .compute = numel != 1024 ? arrays.output(numel, type) : nullptr,
                          .compute_type = type};
        const std::int64_t count = QuantisedBlock::count(numel);
        auto* blocks = arrays.scratch<QuantisedBlock>(count);
        std::fill_n(blocks, count, QuantisedBlock{});
        for (const std::uint64_t seed : {0x123456789ULL, 0x987654321ULL}) {
          const QuantisedMoments moments{.blocks = blocks, .first_element = 384, .seed = seed};
          if (gpu) {
            EXPECT_EQ(module.update_quantised(queue, pass, moments), kSuccess);
          } else {
            kPortable.update_quantised(pass, moments, {0, numel});
          }
        }
        results[gpu ? 0 : 1].assign(blocks, blocks + count);
      });
      EXPECT_TRUE(
          std::ranges::equal(std::as_bytes(std::span(results[0])), std::as_bytes(std::span(results[1]))));
    }
  }
}

TEST_P(CudaKernel, Muon) {
  const Rule muon = sample_rule_of("Muon");
  for (const std::int64_t numel : kNumels) {
    compare(0, [&](GuardedArrays& arrays, bool gpu) {
      const Update pass{.numel = numel,
                        .rule = muon,
                        .gradient = arrays.random(Role::kInput, numel),
                        .moments = {arrays.random(Role::kOutput, numel)}};
      auto* direction = static_cast<Bf16*>(arrays.output(numel, Type::kBf16));
      if (!gpu) return kPortable.muon_direction(pass, direction, {0, numel});
      EXPECT_EQ(module.muon_direction(queue, pass, direction), kSuccess);
    });
    for (const Type type : kTypes) {
      compare(0, [&](GuardedArrays& arrays, bool gpu) {
        const Update pass{.numel = numel,
                          .rule = muon,
                          .master = arrays.random(Role::kOutput, numel),
                          .compute = numel != 1024 ? arrays.output(numel, type) : nullptr,
                          .compute_type = type};
        const auto* direction = static_cast<const Bf16*>(arrays.input(numel, Type::kBf16));
        if (!gpu) return kPortable.muon_update(pass, direction, {0, numel});
        EXPECT_EQ(module.muon_update(queue, pass, direction), kSuccess);
      });
    }
  }
}

TEST_P(CudaKernel, LambNorms) {
  const Rule lamb = sample_rule_of("Lamb");
  for (const std::int64_t numel : kNumels) {
    compare(0, [&](GuardedArrays& arrays, bool gpu) {
      const Update pass = make_update(arrays, numel, lamb, Role::kInput);
      double* sums = arrays.holding<double>(Role::kOutput, {0.5, 0.25});
      double* scratch = arrays.scratch<double>(2 * kMaxBlocks);
      if (gpu) {
        EXPECT_EQ(module.add_lamb_norms(queue, pass, sums, scratch), kSuccess);
      } else {
        const LambNorms norms = kPortable.lamb_norms(pass, {0, numel});
        sums[0] += norms.master;
        sums[1] += norms.direction;
      }
    });
  }
}

TEST_P(CudaKernel, CrossEntropy) {
  constexpr std::int64_t kRows = 4;
  constexpr std::pair<std::int64_t, std::int64_t> kClassesAndStrides[] = {
      {1, 1}, {7, 7}, {999, 999}, {999, 1024}, {2048, 2048}, {5003, 5003}};
  for (const auto& [classes, stride] : kClassesAndStrides) {
    for (const Type type : kTypes) {
      CrossEntropy pass{
          .rows = kRows, .classes = classes, .row_stride = stride, .type = type, .ignored_label = -100};
      const auto give_logits = [&](GuardedArrays& arrays, Role role) {
        pass.logits = arrays.random(role, (kRows - 1) * pass.row_stride + pass.classes, type);
        pass.labels =
            arrays.holding<std::int64_t>(Role::kInput, {0, -100, pass.classes - 1, pass.classes / 2});
      };
      compare(kReordering, [&](GuardedArrays& arrays, bool gpu) {
        give_logits(arrays, Role::kInput);
        pass.normalizers = arrays.output<Normalizer>(kRows);
        float* loss = arrays.output(1);
        double* scratch = arrays.scratch<double>(kRows);
        if (gpu) {
          EXPECT_EQ(module.cross_entropy_forward(queue, pass, loss, scratch), kSuccess);
        } else {
          *loss = static_cast<float>(kPortable.cross_entropy_forward(pass, {0, kRows}));
          pass.normalizers[1] = {};  // Nothing reads an ignored row's.
        }
      });
      compare(kReordering, [&](GuardedArrays& arrays, bool gpu) {
        give_logits(arrays, Role::kOutput);
        pass.normalizers = arrays.holding<Normalizer>(Role::kInput, {{5, 0.5}, {0, 0}, {6, 0}, {5.5, 1}});
        const float* upstream = arrays.holding<float>(Role::kInput, {64});
        if (!gpu) return kPortable.cross_entropy_backward(pass, {0, kRows}, *upstream);
        EXPECT_EQ(module.cross_entropy_backward(queue, pass, upstream), kSuccess);
      });
    }
  }
}

/// Calls visit(tokens, number of elements) for each shape and type.
void for_each_matrix(const std::function<void(const Tokens&, std::int64_t)>& visit) {
  for (const auto& [rows, width] : kShapes) {
    for (const Type type : kTypes) visit({rows, width, type}, rows * width);
  }
}

enum class Norm { kLayerAfterBlend, kRmsAlone, kBlendAlone };
constexpr Norm kNorms[] = {Norm::kLayerAfterBlend, Norm::kRmsAlone, Norm::kBlendAlone};

TEST_P(CudaKernel, NormForward) {
  for_each_matrix([&](const Tokens& tokens, std::int64_t numel) {
    for (const Norm norm : kNorms) {
      compare(kReordering, [&](GuardedArrays& arrays, bool gpu) {
        NormForward pass{.tokens = tokens,
                         .input = arrays.input(numel, tokens.type),
                         .centred = norm == Norm::kLayerAfterBlend,
                         .epsilon = 0.01F};
        if (norm != Norm::kRmsAlone) {
          pass.bias = arrays.input(tokens.width, tokens.type);
          pass.dropout = kDropout;
          pass.residual = arrays.input(numel, tokens.type);
          pass.sum = arrays.output(numel, tokens.type);
        }
        if (norm != Norm::kBlendAlone) {
          pass.weight = arrays.input(tokens.width, tokens.type);
          pass.output = arrays.output(numel, tokens.type);
          pass.moments = arrays.output<Moments>(tokens.rows);
        }
        if (pass.centred) pass.shift = arrays.input(tokens.width, tokens.type);
        if (!gpu) return kPortable.norm_forward(pass, {0, tokens.rows});
        EXPECT_EQ(module.norm_forward(queue, pass), kSuccess);
      });
    }
  });
}

TEST_P(CudaKernel, NormBackward) {
  for_each_matrix([&](const Tokens& tokens, std::int64_t numel) {
    for (const Norm norm : kNorms) {
      compare(kReordering, [&](GuardedArrays& arrays, bool gpu) {
        const auto bands = [&] { return arrays.output(tokens.bands() * tokens.width); };
        NormBackward pass{.tokens = tokens,
                          .gradient = arrays.input(numel, tokens.type),
                          .centred = norm == Norm::kLayerAfterBlend};
        Drift* scratch = nullptr;
        if (norm != Norm::kRmsAlone) {
          pass.dropout = kDropout;
          pass.of_input = arrays.output(numel, tokens.type);
          pass.bias_bands = bands();
        }
        if (norm != Norm::kBlendAlone) {
          pass.weight = arrays.input(tokens.width, tokens.type);
          pass.sum = arrays.input(numel, tokens.type);
          pass.moments = arrays.random<Moments>(Role::kInput, tokens.rows, /*positive=*/true);
          pass.of_sum = arrays.output(numel, tokens.type);
          pass.weight_bands = bands();
          scratch = arrays.scratch<Drift>(tokens.rows);
        }
        if (pass.centred) pass.shift_bands = bands();
        if (!gpu) return for_each_band(tokens, [&](cpu::Range band) { kPortable.norm_backward(pass, band); });
        EXPECT_EQ(module.norm_backward(queue, pass, scratch), kSuccess);
      });
    }
  });
}

TEST_P(CudaKernel, Activation) {
  for_each_matrix([&](const Tokens& tokens, std::int64_t numel) {
    for (const Curve curve : {Curve::kGelu, Curve::kTanhGelu, Curve::kSilu}) {
      const bool bare = tokens.rows == 17;
      const auto make_pass = [&](GuardedArrays& arrays) {
        return Activation{.tokens = tokens,
                          .curve = curve,
                          .input = arrays.input(numel, tokens.type),
                          .bias = bare ? nullptr : arrays.input(tokens.width, tokens.type),
                          .factor = bare ? nullptr : arrays.input(numel, tokens.type)};
      };
      compare(kReordering, [&](GuardedArrays& arrays, bool gpu) {
        const Activation pass = make_pass(arrays);
        void* output = arrays.output(numel, tokens.type);
        if (!gpu) return kPortable.activation_forward(pass, output, {0, tokens.rows});
        EXPECT_EQ(module.activation_forward(queue, pass, output), kSuccess);
      });
      compare(kReordering, [&](GuardedArrays& arrays, bool gpu) {
        const Activation pass = make_pass(arrays);
        const ActivationGradients of{
            .of_output = arrays.input(numel, tokens.type),
            .of_input = arrays.output(numel, tokens.type),
            .of_factor = bare ? nullptr : arrays.output(numel, tokens.type),
            .bias_bands = bare ? nullptr : arrays.output(tokens.bands() * tokens.width)};
        if (!gpu) {
          return for_each_band(tokens,
                               [&](cpu::Range band) { kPortable.activation_backward(pass, of, band); });
        }
        EXPECT_EQ(module.activation_backward(queue, pass, of), kSuccess);
      });
    }
  });
}

TEST_P(CudaKernel, AddBands) {
  for_each_matrix([&](const Tokens& tokens, std::int64_t /*numel*/) {
    compare(kReordering, [&](GuardedArrays& arrays, bool gpu) {
      const AddBands pass{tokens, arrays.random(Role::kInput, tokens.bands() * tokens.width),
                          arrays.output(tokens.width, tokens.type)};
      if (!gpu) return kPortable.add_bands(pass, {0, tokens.width});
      EXPECT_EQ(module.add_bands(queue, pass), kSuccess);
    });
  });
}

TEST_P(CudaKernel, Rotate) {
  constexpr std::int64_t kRows = 19;
  for (const std::int64_t pairs : {1, 20, 64}) {
    for (const Type type : kTypes) {
      compare(0, [&](GuardedArrays& arrays, bool gpu) {
        const Tokens tokens{kRows, 3 * 2 * pairs, type};
        const Rotate pass{.tokens = tokens,
                          .pairs = pairs,
                          .input = arrays.input(kRows * tokens.width, type),
                          .cosines = arrays.input(kRows * pairs, type),
                          .sines = arrays.input(kRows * pairs, type),
                          .direction = pairs == 20 ? -1.0F : 1.0F,
                          .output = arrays.output(kRows * tokens.width, type)};
        if (!gpu) return kPortable.rotate(pass, {0, kRows});
        EXPECT_EQ(module.rotate(queue, pass), kSuccess);
      });
    }
  }
}

TEST_P(CudaKernel, AFailedLaunchIsReportedOnce) {
  const float from = 1;
  float to = 0;
  const Convert pass{.numel = 1, .from = &from, .to = &to};
  ::setenv("SHARDRUN_SIMULATED_CAPABILITY", "61", 1);
  EXPECT_EQ(module.convert(queue, pass), kNoKernelImage);
  ::unsetenv("SHARDRUN_SIMULATED_CAPABILITY");
  EXPECT_NE(module.convert({.device = 99}, pass), kSuccess);
  EXPECT_EQ(to, 0);
  EXPECT_EQ(module.convert(queue, pass), kSuccess);
  EXPECT_EQ(to, 1);
}

INSTANTIATE_TEST_SUITE_P(, CudaKernel,
                         testing::Values(on_host::Order::kAscending, on_host::Order::kDescending),
                         [](const auto& run) { return run.index == 0 ? "ascending" : "descending"; });

}  // namespace
}  // namespace shardrun::kernels::cuda
