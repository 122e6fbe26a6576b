#include <immintrin.h>

#include "kernels/cpu/loops.h"

namespace shardrun::kernels::cpu {
namespace {

struct Avx512 {
  using Floats [[gnu::vector_size(64)]] = float;
  using Doubles [[gnu::vector_size(64)]] = double;
  using Bits [[gnu::vector_size(64)]] = std::uint32_t;
  using Shorts [[gnu::vector_size(32)]] = std::uint16_t;
  using Bytes [[gnu::vector_size(16)]] = std::uint8_t;

  static Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Bits extend(Shorts x) { return Bits(_mm512_cvtepu16_epi32(__m256i(x))); }
  static Shorts truncate(Bits x) { return Shorts(_mm512_cvtepi32_epi16(__m512i(x))); }
  static Floats from_fp16(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
  static Shorts to_fp16(Floats x) { return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
  static Doubles low_half(Floats x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
  static Doubles high_half(Floats x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); }

  /// In assembly, so that the compiler is never told that it may use AVX512-BF16.
  static Floats multiply_add_pairs(Bits a, Floats b, Floats c) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }
};

void multiply_in_pairs(Matmul pass, float* scratch) {
  const bool pairs = pass.left.type == Type::kBf16 && pass.right.type == Type::kBf16;
  (pairs ? MatmulLoops<Avx512, PairedWords<Avx512>>::multiply : MatmulLoops<Avx512>::multiply)(pass, scratch);
}

}  // namespace

constinit const Kernels kAvx512 = Loops<Avx512>::table("avx512");
constinit const Kernels kAvx512Bf16 = Loops<Avx512>::table("avx512bf16", multiply_in_pairs);

}  // namespace shardrun::kernels::cpu
