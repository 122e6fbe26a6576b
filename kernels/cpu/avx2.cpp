#include <immintrin.h>

#include "kernels/cpu/loops.h"

namespace shardrun::kernels::cpu {
namespace {

struct Avx2 {
  using Floats [[gnu::vector_size(32)]] = float;
  using Doubles [[gnu::vector_size(32)]] = double;
  using Bits [[gnu::vector_size(32)]] = std::uint32_t;
  using Shorts [[gnu::vector_size(16)]] = std::uint16_t;
  using Bytes [[gnu::vector_size(8)]] = std::uint8_t;

  static Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Bits extend(Shorts x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
  static Shorts truncate(Bits x) {
    const auto whole = __m256i(x);
    return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
  }
  static Floats from_fp16(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
  static Shorts to_fp16(Floats x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
  static Doubles low_half(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
  static Doubles high_half(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
};

}  // namespace

constinit const Kernels kAvx2 = Loops<Avx2>::table("avx2");

}  // namespace shardrun::kernels::cpu
