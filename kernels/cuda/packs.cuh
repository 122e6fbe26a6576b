#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels/cuda/kernels.h"

/// A pack is the run of elements that one thread moves with one wide load or store.
namespace shardrun::kernels::cuda {

inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;
/// The size of a pack in a pass over flat arrays, which is 16 bytes of fp32.
inline constexpr int kPackNumel = 4;
/// The size of a pack in a pass over a matrix's rows.
inline constexpr int kPackBytes = 16;
template <typename T>
inline constexpr int kRowPackNumel = kPackBytes / sizeof(T);

/// See Note [Shared formulas].
struct Math {
  SHARDRUN_HD static float sqrt(float x) { return sqrtf(x); }
  SHARDRUN_HD static float exp(float x) { return expf(x); }
  SHARDRUN_HD static float abs(float x) { return fabsf(x); }
  SHARDRUN_HD static float broadcast(float x) { return x; }
  SHARDRUN_HD static float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
  /// To two units in the last place. An exact division would make activations slower than memory.
  SHARDRUN_HD static float reciprocal(float x) {
#ifdef __CUDA_ARCH__
    return __fdividef(1, x);
#else
    return 1 / x;
#endif
  }
};

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(Bf16 x) { return __bfloat162float(__ushort_as_bfloat16(x.bits)); }
__device__ inline float widen(Fp16 x) { return __half2float(__ushort_as_half(x.bits)); }

__device__ inline void narrow(float x, float& to) { to = x; }
__device__ inline void narrow(float x, Bf16& to) { to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x)); }
__device__ inline void narrow(float x, Fp16& to) { to.bits = __half_as_ushort(__float2half_rn(x)); }

template <int kNumel>
struct Floats {
  float lanes[kNumel];

  __device__ void operator+=(const Floats& other) {
#pragma unroll
    for (int lane = 0; lane < kNumel; ++lane) lanes[lane] += other.lanes[lane];
  }
};

template <typename T, int kNumel>
struct alignas(sizeof(T) * kNumel) Pack {
  T lanes[kNumel];
};

/// Each array is judged on its own, since the arrays of one pass may start at unlike offsets.
template <int kNumel, typename T>
__device__ bool is_wide(const T* data, int count) {
  return count == kNumel && reinterpret_cast<std::uintptr_t>(data) % sizeof(Pack<T, kNumel>) == 0;
}

template <int kNumel, typename T>
__device__ Pack<T, kNumel> load_wide(const T* from) {
  // On the host, it is in binding a reference that clang checks the alignment.
  const Pack<T, kNumel>& pack = *reinterpret_cast<const Pack<T, kNumel>*>(from);
  return pack;
}

/// The lanes from `count` on are `filler`.
template <int kNumel = kPackNumel, typename T>
__device__ Floats<kNumel> load(const T* from, int count, float filler = 0) {
  Floats<kNumel> x;
  if (is_wide<kNumel>(from, count)) {
    const Pack<T, kNumel> pack = load_wide<kNumel>(from);
#pragma unroll
    for (int lane = 0; lane < kNumel; ++lane) x.lanes[lane] = widen(pack.lanes[lane]);
  } else {
#pragma unroll
    for (int lane = 0; lane < kNumel; ++lane) x.lanes[lane] = lane < count ? widen(from[lane]) : filler;
  }
  return x;
}

template <int kNumel, typename T>
__device__ void store(const Floats<kNumel>& x, T* to, int count) {
  Pack<T, kNumel> pack;
#pragma unroll
  for (int lane = 0; lane < kNumel; ++lane) narrow(x.lanes[lane], pack.lanes[lane]);
  if (is_wide<kNumel>(to, count)) {
    // A plain assignment is often split up again, to share its code with the other branch.
    using Word = std::conditional_t<sizeof(pack) == sizeof(uint2), uint2, uint4>;
    Word words[sizeof(pack) / sizeof(Word)];
    memcpy(words, &pack, sizeof(pack));
#pragma unroll
    for (int i = 0; i < sizeof(pack) / sizeof(Word); ++i) __stwb(reinterpret_cast<Word*>(to) + i, words[i]);
  } else {
#pragma unroll
    for (int lane = 0; lane < kNumel; ++lane) {
      if (lane < count) to[lane] = pack.lanes[lane];
    }
  }
}

/// Calls visit(index, count) for the packs that start at `first` and every `stride` after it.
template <int kNumel, typename Visit>
__device__ void for_each_pack(std::int64_t first, std::int64_t stride, std::int64_t end, Visit visit) {
  for (std::int64_t index = first; index < end; index += stride) {
    visit(index, end - index < kNumel ? static_cast<int>(end - index) : kNumel);
  }
}

/// This thread's packs of a flat pass that was launched with blocks_for(numel).
template <typename Visit>
__device__ void for_each_flat_pack(std::int64_t numel, Visit visit) {
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for_each_pack<kPackNumel>(thread * kPackNumel, std::int64_t{gridDim.x} * kThreads * kPackNumel, numel,
                            visit);
}

/// The number of blocks does not depend on the GPU, so the order of a sum does not either.
inline std::int64_t blocks_for(std::int64_t numel) {
  constexpr std::int64_t kBlockNumel = kThreads * kPackNumel;
  return numel >= kMaxBlocks * kBlockNumel ? kMaxBlocks : (numel + kBlockNumel - 1) / kBlockNumel;
}

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), std::int64_t blocks, Stream stream, Arguments... arguments) {
  if (blocks <= 0) return;
  // Unlike triple chevrons this is C++, so the tests can compile it for the host.
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace shardrun::kernels::cuda
