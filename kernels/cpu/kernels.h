#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cpu/attention.h"
#include "kernels/matmul.h"
#include "kernels/passes.h"
#include "kernels/token_passes.h"

namespace shardrun::kernels::cpu {

/// Elements, or in a pass over a matrix rows.
struct Range {
  std::int64_t begin;
  std::int64_t end;
};

/// The kernels as compiled for one instruction set. Each does a range of its pass on the calling thread.
struct Kernels {
  const char* instruction_set;
  /// The whole of it. `scratch` holds Matmul::scratch_numel() floats, and is best aligned to 64 bytes.
  void (*matmul)(Matmul, float* scratch);
  void (*convert)(Convert, Range);
  /// Returns the result's sum of squares if asked to, and otherwise 0.
  double (*accumulate)(Accumulate, Range, bool squares);
  void (*update)(Update, Range);
  LambNorms (*lamb_norms)(Update, Range);
  /// The range starts on a block's boundary.
  void (*update_quantised)(Update, QuantisedMoments, Range);
  /// These convert one of the two moments. Encoding rounds to the nearest, and decoding gives whole blocks.
  void (*encode_moment)(const float* from, std::int64_t numel, int moment, QuantisedBlock* to);
  void (*decode_moment)(const QuantisedBlock* from, std::int64_t blocks, int moment, float* to);
  /// The halves of Muon's step. The first uses the gradient and one moment, and the second only the weights.
  void (*muon_direction)(Update, Bf16* direction, Range);
  void (*muon_update)(Update, const Bf16* orthogonalised, Range);
  /// Returns the sum of the losses. Labels must be valid.
  double (*cross_entropy_forward)(CrossEntropy, Range);
  void (*cross_entropy_backward)(CrossEntropy, Range, float upstream);

  void (*norm_forward)(NormForward, Range);
  /// The backward passes take one band; see Note [Sums by band].
  void (*norm_backward)(NormBackward, Range band);
  void (*activation_forward)(Activation, void* output, Range);
  void (*activation_backward)(Activation, ActivationGradients, Range band);
  void (*rotate)(Rotate, Range);
  void (*add_bands)(AddBands, Range columns);

  /// `workspace` is laid out by AttentionLayout. The positions' gradients are summed over the given rows.
  void (*attention_forward)(const Attention&, Range, std::int64_t key_head, float* workspace);
  void (*attention_backward)(const Attention&, Range, std::int64_t key_head, float* workspace);
};

/// All that this processor runs, narrowest first.
std::vector<const Kernels*> runnable();

/// Those named by SHARDRUN_CPU_ISA (avx512bf16, avx512, avx2 or portable), or else the widest that this
/// processor runs. Throws std::invalid_argument if it cannot run the ones named.
const Kernels& kernels();

extern const Kernels kPortable;
extern const Kernels kAvx2;
extern const Kernels kAvx512;
/// kAvx512, but for the matmul of two bf16 operands.
extern const Kernels kAvx512Bf16;

}  // namespace shardrun::kernels::cpu
