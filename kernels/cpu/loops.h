#pragma once

#include <cstdint>

#include "kernels/cpu/attention_loops.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/matmul_loops.h"
#include "kernels/cpu/quantised_loops.h"
#include "kernels/cpu/token_loops.h"
#include "kernels/cpu/vectors.h"
#include "kernels/optimizers/base/formulas.h"

namespace shardrun::kernels::cpu {

/// See Note [One instruction set per object]. Passes come by value, so that the compiler knows that no
/// store changes them, and kernels are flattened, so that the count of a whole vector is a constant.
template <typename Isa>
class Loops {
 public:
  static constexpr Kernels table(const char* instruction_set,
                                 decltype(Kernels::matmul) matmul = MatmulLoops<Isa>::multiply) {
    return {.instruction_set = instruction_set,
            .matmul = matmul,
            .convert = convert,
            .accumulate = accumulate,
            .update = update,
            .lamb_norms = lamb_norms,
            .update_quantised = QuantisedLoops<Isa>::update,
            .encode_moment = QuantisedLoops<Isa>::encode,
            .decode_moment = QuantisedLoops<Isa>::decode,
            .muon_direction = muon_direction,
            .muon_update = muon_update,
            .cross_entropy_forward = cross_entropy_forward,
            .cross_entropy_backward = cross_entropy_backward,
            .norm_forward = TokenLoops<Isa>::norm_forward,
            .norm_backward = TokenLoops<Isa>::norm_backward,
            .activation_forward = TokenLoops<Isa>::activation_forward,
            .activation_backward = TokenLoops<Isa>::activation_backward,
            .rotate = TokenLoops<Isa>::rotate,
            .add_bands = TokenLoops<Isa>::add_bands,
            .attention_forward = AttentionLoops<Isa>::forward,
            .attention_backward = AttentionLoops<Isa>::backward};
  }

 private:
  using V = Vectors<Isa>;
  using Floats = typename V::Floats;

  [[gnu::flatten]] static void convert(Convert pass, Range range) {
    with_type(pass.from_type, [&]<typename From>(From) {
      with_type(pass.to_type, [&]<typename To>(To) {
        const auto* from = static_cast<const From*>(pass.from);
        auto* to = static_cast<To*>(pass.to);
        V::for_each(range,
                    [&](std::int64_t i, int count) { V::store(V::load(from + i, count), to + i, count); });
      });
    });
  }

  [[gnu::flatten]] static double accumulate(Accumulate pass, Range range, bool with_squares) {
    typename V::SumOfSquares squares;
    float* const sum = pass.sum;
    const int part_count = pass.part_count;
    const bool onto_content = pass.onto_content;
    const bool changes_sum = pass.changes_sum();
    with_type(pass.part_type, [&]<typename Part>(Part) {
      V::for_each(range, [&](std::int64_t i, int count) {
        Floats x = onto_content ? V::load(sum + i, count) : Floats{};
        for (int part = 0; part < part_count; ++part) {
          x += V::load(static_cast<const Part*>(pass.parts[part]) + i, count);
        }
        if (changes_sum) V::store(x, sum + i, count);
        if (with_squares) squares.add(x);
      });
    });
    return squares.total();
  }

  template <int kCount>
  static Slot<Floats> load_slot(const Update& pass, std::int64_t i, int count) {
    Slot<Floats> slot{.master = V::load(pass.master + i, count)};
    for (int m = 0; m < kCount; ++m) slot.moments[m] = V::load(pass.moments[m] + i, count);
    return slot;
  }

  template <int kCount, typename Compute, typename Formula>
  [[gnu::flatten]] static void update_with(Formula formula, Update pass, Range range) {
    auto* compute = static_cast<Compute*>(pass.compute);
    V::for_each(range, [&](std::int64_t i, int count) {
      Slot<Floats> slot = load_slot<kCount>(pass, i, count);
      take_step<kCount, V>(formula, slot, pass.rule.gradient_scale * V::load(pass.gradient + i, count));
      V::store(slot.master, pass.master + i, count);
      for (int m = 0; m < kCount; ++m) V::store(slot.moments[m], pass.moments[m] + i, count);
      if (compute != nullptr) V::store(slot.master, compute + i, count);
    });
  }

  static void update(Update pass, Range range) {
    with_formula(pass.rule, [&]<typename Count>(auto formula, Count) {
      with_type(pass.compute_type,
                [&]<typename Compute>(Compute) { update_with<Count::value, Compute>(formula, pass, range); });
    });
  }

  [[gnu::flatten]] static LambNorms lamb_norms(Update pass, Range range) {
    const auto lamb = formula_of<Lamb>(pass.rule);
    typename V::SumOfSquares master;
    typename V::SumOfSquares along;
    V::for_each(range, [&](std::int64_t i, int count) {
      Slot<Floats> slot = load_slot<kMomentCount<Lamb>>(pass, i, count);
      const Floats gradient = pass.rule.gradient_scale * V::load(pass.gradient + i, count);
      master.add(slot.master);
      along.add(lamb.direction<V>(slot.master, gradient, slot.moments[0], slot.moments[1]));
    });
    return {.master = master.total(), .direction = along.total()};
  }

  [[gnu::flatten]] static void muon_direction(Update pass, Bf16* direction, Range range) {
    const auto muon = formula_of<Muon>(pass.rule);
    V::for_each(range, [&](std::int64_t i, int count) {
      Floats buffer = V::load(pass.moments[0] + i, count);
      const Floats gradient = pass.rule.gradient_scale * V::load(pass.gradient + i, count);
      V::store(muon.direction(gradient, buffer), direction + i, count);
      V::store(buffer, pass.moments[0] + i, count);
    });
  }

  [[gnu::flatten]] static void muon_update(Update pass, const Bf16* orthogonalised, Range range) {
    const auto muon = formula_of<Muon>(pass.rule);
    with_type(pass.compute_type, [&]<typename Compute>(Compute) {
      auto* compute = static_cast<Compute*>(pass.compute);
      V::for_each(range, [&](std::int64_t i, int count) {
        const Floats master = muon.moved(V::load(pass.master + i, count), V::load(orthogonalised + i, count));
        V::store(master, pass.master + i, count);
        if (compute != nullptr) V::store(master, compute + i, count);
      });
    });
  }

  template <typename T>
  static Floats load_logits(const T* from, int count) {
    return V::fill_from(count, V::load(from, count), -__builtin_inff());
  }

  /// Passes over NaNs; they surface in the sum.
  template <typename T>
  static float largest(const T* logits, std::int64_t classes) {
    Floats lanes = V::broadcast(kLowestLogit);
    V::for_each({0, classes}, [&](std::int64_t i, int count) {
      const Floats x = load_logits(logits + i, count);
      lanes = x > lanes ? x : lanes;
    });
    return V::largest(lanes);
  }

  template <typename T>
  static Normalizer normalizer(const T* logits, std::int64_t classes) {
    // Short runs in fp32, so that the rounding error does not grow with the vocabulary.
    constexpr std::int64_t kRun = 64 * V::kLanes;
    const float max = largest(logits, classes);
    double sum = 0;
    for (std::int64_t begin = 0; begin < classes; begin += kRun) {
      Floats run{};
      V::for_each({begin, begin + kRun < classes ? begin + kRun : classes},
                  [&](std::int64_t i, int count) { run += V::exp(load_logits(logits + i, count) - max); });
      sum += V::sum_of_lanes(run);
    }
    return {.max = max, .log_sum = static_cast<float>(__builtin_log(sum))};
  }

  [[gnu::flatten]] static double cross_entropy_forward(CrossEntropy pass, Range rows) {
    double loss = 0;
    with_type(pass.type, [&]<typename T>(T) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const std::int64_t label = pass.labels[row];
        const T* logits = static_cast<const T*>(pass.logits) + row * pass.row_stride;
        if (label == pass.ignored_label) {
          pass.normalizers[row] = {};
        } else {
          pass.normalizers[row] = normalizer(logits, pass.classes);
          loss -= pass.normalizers[row].log_probability(V::load(logits + label, 1))[0];
        }
      }
    });
    return loss;
  }

  [[gnu::flatten]] static void cross_entropy_backward(CrossEntropy pass, Range rows, float upstream) {
    with_type(pass.type, [&]<typename T>(T) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const std::int64_t label = pass.labels[row];
        T* logits = static_cast<T*>(pass.logits) + row * pass.row_stride;
        if (label == pass.ignored_label) {
          std::memset(logits, 0, pass.classes * sizeof(T));
          continue;
        }
        const Normalizer softmax = pass.normalizers[row];
        const Floats label_logit = load_logits(logits + label, 1);
        V::for_each({0, pass.classes}, [&](std::int64_t i, int count) {
          V::store(logit_gradient<V>(load_logits(logits + i, count), 0, softmax, upstream), logits + i,
                   count);
        });
        V::store(logit_gradient<V>(label_logit, 1, softmax, upstream), logits + label, 1);
      }
    });
  }
};

}  // namespace shardrun::kernels::cpu
