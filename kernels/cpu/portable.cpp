#include "kernels/cpu/loops.h"

namespace shardrun::kernels::cpu {
namespace {

/// The compiler's generic vectors, which become SSE2 or NEON.
struct Portable {
  using Floats [[gnu::vector_size(16)]] = float;
  using Doubles [[gnu::vector_size(16)]] = double;
  using Bits [[gnu::vector_size(16)]] = std::uint32_t;
  using Shorts [[gnu::vector_size(8)]] = std::uint16_t;
  using Bytes [[gnu::vector_size(4)]] = std::uint8_t;
  using Ints [[gnu::vector_size(16)]] = std::int32_t;

  /// The difference between the exponent biases of fp32 and fp16, in fp32's exponent field.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static Floats sqrt(Floats x) {
    return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
  }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
  static Bits extend(Shorts x) { return __builtin_convertvector(x, Bits); }
  static Shorts truncate(Bits x) { return __builtin_convertvector(x, Shorts); }
  static Doubles low_half(Floats x) { return Doubles{x[0], x[1]}; }
  static Doubles high_half(Floats x) { return Doubles{x[2], x[3]}; }

  static Floats from_fp16(Shorts x) {
    const Bits bits = extend(x);
    const Bits magnitude = bits & 0x7fff;
    const auto subnormal = Bits(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24F);
    const Bits normal = (magnitude << 13) + kRebias;
    const Bits finite = magnitude < 0x0400 ? subnormal : normal;
    return Floats((magnitude < 0x7c00 ? finite : normal + kRebias) | ((bits & 0x8000) << 16));
  }

  static Shorts to_fp16(Floats x) {
    const Bits bits = Bits(x) & 0x7fffffff;
    const auto magnitude = Floats(bits);
    // At 0.5 an fp32's last place is 2^-24, as is a subnormal fp16's, so the addition does the rounding.
    const Bits subnormal = Bits(magnitude + 0.5F) & 0x7ff;
    const Bits normal = (bits - kRebias + 0xfff + ((bits >> 13) & 1)) >> 13;
    const Bits finite = magnitude < 0x1p-14F ? subnormal : normal;
    const Bits infinity_or_nan = bits > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
    return truncate((magnitude < 0x1p16F ? finite : infinity_or_nan) | ((Bits(x) >> 16) & 0x8000));
  }
};

}  // namespace

constinit const Kernels kPortable = Loops<Portable>::table("portable");

}  // namespace shardrun::kernels::cpu
