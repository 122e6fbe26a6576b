#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/vectors.h"
#include "kernels/optimizers/base/formulas.h"

namespace shardrun::kernels::cpu {

/// See Note [Moments in 8 bits] and Note [One instruction set per object].
template <typename Isa>
class QuantisedLoops {
 public:
  static void update(Update pass, QuantisedMoments moments, Range range) {
    with_type(pass.compute_type,
              [&]<typename Compute>(Compute) { update_with<Compute>(pass, moments, range); });
  }

  [[gnu::flatten]] static void encode(const float* from, std::int64_t numel, int moment, QuantisedBlock* to) {
    for (std::int64_t begin = 0; begin < numel; begin += kNumel, ++to) {
      Floats values[kVectors] = {};
      std::memcpy(values, from + begin, length(begin, numel) * sizeof(float));
      const auto nearest = [](int /*vector*/) { return Bits{} + MomentCode<0>::kHalfLevel; };
      moment == 0 ? store<0>(values, nearest, *to) : store<1>(values, nearest, *to);
    }
  }

  [[gnu::flatten]] static void decode(const QuantisedBlock* from, std::int64_t blocks, int moment,
                                      float* to) {
    for (std::int64_t block = 0; block < blocks; ++block) {
      for (int vector = 0; vector < kVectors; ++vector, to += V::kLanes)
        V::store(moment == 0 ? load<0>(from[block], vector) : load<1>(from[block], vector), to, V::kLanes);
    }
  }

 private:
  using V = Vectors<Isa>;
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using Bytes = typename Isa::Bytes;
  static constexpr int kNumel = QuantisedBlock::kNumel;
  static constexpr int kVectors = kNumel / V::kLanes;

  /// Of the block that starts at `begin`.
  static std::int64_t length(std::int64_t begin, std::int64_t end) {
    return end - begin < kNumel ? end - begin : kNumel;
  }

  template <int kMoment>
  static Floats load(const QuantisedBlock& block, int vector) {
    Bytes codes;
    std::memcpy(&codes, &block.codes[kMoment][vector * V::kLanes / 4], sizeof(codes));
    return MomentCode<kMoment>::template decode<Floats>(__builtin_convertvector(codes, Bits),
                                                        block.bases[kMoment]);
  }

  template <int kMoment, typename Noise>
  static void store(const Floats (&values)[kVectors], Noise noise, QuantisedBlock& block) {
    using Code = MomentCode<kMoment>;
    Bits levels[kVectors];
    Bits tops{};
    for (int vector = 0; vector < kVectors; ++vector) {
      levels[vector] = Code::level(values[vector], noise(vector));
      tops = levels[vector] > tops ? levels[vector] : tops;
    }
    std::uint32_t top = 0;
    for (int lane = 0; lane < V::kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
    const std::uint32_t base = Code::base(top);
    block.bases[kMoment] = base;
    for (int vector = 0; vector < kVectors; ++vector) {
      const Bytes codes = __builtin_convertvector(Code::encode(values[vector], levels[vector], base), Bytes);
      std::memcpy(&block.codes[kMoment][vector * V::kLanes / 4], &codes, sizeof(codes));
    }
  }

  template <typename Compute>
  [[gnu::flatten]] static void update_with(Update pass, QuantisedMoments moments, Range range) {
    const auto adam = formula_of<Adam8bit>(pass.rule);
    auto* compute = static_cast<Compute*>(pass.compute);
    for (std::int64_t begin = range.begin; begin < range.end; begin += kNumel) {
      QuantisedBlock& block = moments.blocks[begin / kNumel];
      Floats firsts[kVectors] = {};
      Floats seconds[kVectors] = {};
      V::for_each({begin, begin + length(begin, range.end)}, [&](std::int64_t i, int count) {
        const auto vector = static_cast<int>((i - begin) / V::kLanes);
        Floats master = V::load(pass.master + i, count);
        firsts[vector] = load<0>(block, vector);
        seconds[vector] = load<1>(block, vector);
        adam.update<V>(master, pass.rule.gradient_scale * V::load(pass.gradient + i, count), firsts[vector],
                       seconds[vector]);
        V::store(master, pass.master + i, count);
        if (compute != nullptr) V::store(master, compute + i, count);
      });
      const auto elements = [&](int vector) {
        return V::indices(moments.first_element + begin + vector * V::kLanes);
      };
      store<0>(
          firsts, [&](int vector) { return MomentCode<0>::noise(elements(vector), moments.seed); }, block);
      store<1>(
          seconds, [&](int vector) { return MomentCode<1>::noise(elements(vector), moments.seed); }, block);
    }
  }
};

}  // namespace shardrun::kernels::cpu
