#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu/vectors.h"

// A matmul packs its operands into 32-bit words. A depth is one index along the dimension that is summed
// over, and a word holds the values of one or two depths. Each kind of word has:
//   kDepths        how many depths a word holds
//   with_element   calls its argument with an element of an operand's type
//   along          loads a vector of words from `count` depths that lie side by side
//   across         loads a word for each of `count` adjacent rows or columns, whose depths are `stride` apart
//   multiply_add   returns sums + word x words
// Whatever lies past a count is loaded as zero.
namespace shardrun::kernels::cpu {

/// One depth of any type, widened to fp32.
template <typename Isa>
struct WideWords {
  using V = Vectors<Isa>;
  using Floats = typename V::Floats;
  static constexpr int kDepths = 1;

  template <typename Visit>
  static void with_element(Type type, Visit visit) {
    with_type(type, visit);
  }
  template <typename T>
  static Floats along(const T* from, int count) {
    return V::load(from, count);
  }
  template <typename T>
  static Floats across(const T* from, int count, std::int64_t /*stride*/, std::int64_t /*depths*/) {
    return V::load(from, count);
  }
  static Floats multiply_add(const float* word, Floats words, Floats sums) {
    return Isa::multiply_add(V::broadcast(*word), words, sums);
  }
};

/// Two depths of bf16, for an Isa with `multiply_add_pairs`. A word is no number, so nothing but that
/// instruction may compute with it.
template <typename Isa>
struct PairedWords {
  using V = Vectors<Isa>;
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  static constexpr int kDepths = 2;

  template <typename Visit>
  static void with_element(Type /*type*/, Visit visit) {
    visit(Bf16{});
  }
  static Floats along(const Bf16* from, int count) {
    Floats words{};
    std::memcpy(&words, from, count * sizeof(Bf16));
    return words;
  }
  static Floats across(const Bf16* from, int count, std::int64_t stride, std::int64_t depths) {
    const Bits first = __builtin_bit_cast(Bits, V::load(from, count)) >> 16;
    const Bits second = depths > 1 ? __builtin_bit_cast(Bits, V::load(from + stride, count)) : Bits{};
    return __builtin_bit_cast(Floats, first | second);
  }
  static Floats multiply_add(const float* word, Floats words, Floats sums) {
    return Isa::multiply_add_pairs(Bits{} + __builtin_bit_cast(std::uint32_t, *word), words, sums);
  }
};

}  // namespace shardrun::kernels::cpu
