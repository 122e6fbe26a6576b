#pragma once

#include <cstdint>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/vectors.h"

namespace shardrun::kernels::cpu {

/// The kernels of token_passes.h, written as those of Loops are. A row is read several times, but from
/// memory only once.
template <typename Isa>
class TokenLoops {
 public:
  [[gnu::flatten]] static void norm_forward(NormForward pass, Range rows) {
    with_type(pass.tokens.type, [&]<typename T>(T) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        if (pass.sum != nullptr) blend<T>(pass, row);
        if (pass.weight != nullptr) normalize<T>(pass, row);
      }
    });
  }

  [[gnu::flatten]] static void norm_backward(NormBackward pass, Range band) {
    const std::int64_t width = pass.tokens.width;
    const BandSum of_weight(pass.weight_bands, pass.tokens, band);
    const BandSum of_shift(pass.shift_bands, pass.tokens, band);
    const BandSum of_bias(pass.bias_bands, pass.tokens, band);
    const bool normed = pass.weight != nullptr;
    with_type(pass.tokens.type, [&]<typename T>(T) {
      for (std::int64_t row = band.begin; row < band.end; ++row) {
        const Moments moments = normed ? pass.moments[row] : Moments{};
        const Drift drift = normed ? drift_of<T>(pass, row) : Drift{};
        const Dropout::Row mask = pass.dropout.row(row);
        V::for_each({0, width}, [&](std::int64_t column, int count) {
          const std::int64_t i = row * width + column;
          Floats x = load<T>(pass.gradient, i, count);
          if (normed) {
            const Floats unit = moments.standardize(load<T>(pass.sum, i, count));
            of_weight.add(x * unit, column, count);
            of_shift.add(x, column, count);
            x = drift.input_gradient(x * load<T>(pass.weight, column, count), unit, moments);
            store<T>(x, pass.of_sum, i, count);
          }
          if (pass.dropout.active()) {
            x = mask.apply(x, V::indices(column));
            store<T>(x, pass.of_input, i, count);
          }
          of_bias.add(x, column, count);
        });
      }
    });
  }

  [[gnu::flatten]] static void activation_forward(Activation pass, void* output, Range rows) {
    for_each_point(pass, rows,
                   [&]<typename T>(T, Point<Floats> point, std::int64_t i, std::int64_t, int count) {
                     if (pass.factor != nullptr) point.value *= load<T>(pass.factor, i, count);
                     store<T>(point.value, output, i, count);
                   });
  }

  [[gnu::flatten]] static void activation_backward(Activation pass, ActivationGradients gradients,
                                                   Range band) {
    const BandSum of_bias(gradients.bias_bands, pass.tokens, band);
    for_each_point(pass, band,
                   [&]<typename T>(T, Point<Floats> point, std::int64_t i, std::int64_t column, int count) {
                     Floats x = load<T>(gradients.of_output, i, count);
                     if (pass.factor != nullptr) {
                       store<T>(x * point.value, gradients.of_factor, i, count);
                       x *= load<T>(pass.factor, i, count);
                     }
                     x *= point.slope;
                     store<T>(x, gradients.of_input, i, count);
                     of_bias.add(x, column, count);
                   });
  }

  [[gnu::flatten]] static void rotate(Rotate pass, Range rows) {
    const std::int64_t width = pass.tokens.width;
    with_type(pass.tokens.type, [&]<typename T>(T) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        V::for_each({0, pass.pairs}, [&](std::int64_t pair, int count) {
          const Floats cosine = load<T>(pass.cosines, row * pass.pairs + pair, count);
          const Floats sine = load<T>(pass.sines, row * pass.pairs + pair, count) * pass.direction;
          for (std::int64_t i = row * width + pair; i < (row + 1) * width; i += 2 * pass.pairs) {
            Floats x = load<T>(pass.input, i, count);
            Floats y = load<T>(pass.input, i + pass.pairs, count);
            turn(x, y, cosine, sine);
            store<T>(x, pass.output, i, count);
            store<T>(y, pass.output, i + pass.pairs, count);
          }
        });
      }
    });
  }

  [[gnu::flatten]] static void add_bands(AddBands pass, Range columns) {
    const std::int64_t bands = pass.tokens.bands();
    with_type(pass.tokens.type, [&]<typename T>(T) {
      V::for_each(columns, [&](std::int64_t column, int count) {
        Floats sum{};
        for (std::int64_t band = 0; band < bands; ++band) {
          sum += V::load(pass.bands + band * pass.tokens.width + column, count);
        }
        store<T>(sum, pass.total, column, count);
      });
    });
  }

 private:
  using V = Vectors<Isa>;
  using Floats = typename V::Floats;

  /// Adds up one band (see Note [Sums by band]), or does nothing if `bands` is null.
  class BandSum {
   public:
    BandSum(float* bands, Tokens tokens, Range band)
        : sums_(bands == nullptr ? nullptr : bands + band.begin / tokens.band_rows() * tokens.width) {
      if (sums_ != nullptr) std::memset(sums_, 0, tokens.width * sizeof(float));
    }

    void add(Floats x, std::int64_t column, int count) const {
      if (sums_ != nullptr) V::store(V::load(sums_ + column, count) + x, sums_ + column, count);
    }

   private:
    float* sums_;
  };

  template <typename T>
  static Floats load(const void* array, std::int64_t i, int count) {
    return V::load(static_cast<const T*>(array) + i, count);
  }

  template <typename T>
  static void store(Floats x, void* array, std::int64_t i, int count) {
    V::store(x, static_cast<T*>(array) + i, count);
  }

  template <typename T>
  static void blend(const NormForward& pass, std::int64_t row) {
    const Dropout::Row mask = pass.dropout.row(row);
    V::for_each({0, pass.tokens.width}, [&](std::int64_t column, int count) {
      const std::int64_t i = row * pass.tokens.width + column;
      Floats x = load<T>(pass.input, i, count);
      if (pass.bias != nullptr) x += load<T>(pass.bias, column, count);
      if (pass.dropout.active()) x = mask.apply(x, V::indices(column));
      if (pass.residual != nullptr) x += load<T>(pass.residual, i, count);
      store<T>(x, pass.sum, i, count);
    });
  }

  template <typename T>
  static void normalize(const NormForward& pass, std::int64_t row) {
    const std::int64_t width = pass.tokens.width;
    const T* sum = static_cast<const T*>(pass.sum != nullptr ? pass.sum : pass.input) + row * width;
    Floats total{};
    if (pass.centred) {
      V::for_each({0, width}, [&](std::int64_t column, int count) { total += V::load(sum + column, count); });
    }
    const float mean = V::total(total) / width;
    Floats squares{};
    V::for_each({0, width}, [&](std::int64_t column, int count) {
      const Floats distance = V::fill_from(count, V::load(sum + column, count) - mean, 0);
      squares += distance * distance;
    });
    const Moments moments = moments_from(mean, V::total(squares) / width, pass.epsilon);
    pass.moments[row] = moments;
    V::for_each({0, width}, [&](std::int64_t column, int count) {
      Floats x = moments.standardize(V::load(sum + column, count)) * load<T>(pass.weight, column, count);
      if (pass.shift != nullptr) x += load<T>(pass.shift, column, count);
      store<T>(x, pass.output, row * width + column, count);
    });
  }

  template <typename T>
  static Drift drift_of(const NormBackward& pass, std::int64_t row) {
    const std::int64_t width = pass.tokens.width;
    const Moments moments = pass.moments[row];
    Floats shift{};
    Floats stretch{};
    V::for_each({0, width}, [&](std::int64_t column, int count) {
      const std::int64_t i = row * width + column;
      const Floats weighted = load<T>(pass.gradient, i, count) * load<T>(pass.weight, column, count);
      shift += weighted;
      stretch += weighted * moments.standardize(load<T>(pass.sum, i, count));
    });
    return {pass.centred ? V::total(shift) / width : 0, V::total(stretch) / width};
  }

  /// Calls visit(T, curve(input + bias), index, column, count).
  template <typename Visit>
  static void for_each_point(const Activation& pass, Range rows, Visit visit) {
    with_curve(pass.curve, [&](auto curve) {
      with_type(pass.tokens.type, [&]<typename T>(T type) {
        for (std::int64_t row = rows.begin; row < rows.end; ++row) {
          V::for_each({0, pass.tokens.width}, [&](std::int64_t column, int count) {
            const std::int64_t i = row * pass.tokens.width + column;
            Floats x = load<T>(pass.input, i, count);
            if (pass.bias != nullptr) x += load<T>(pass.bias, column, count);
            visit(type, activate<decltype(curve)::value, V>(x), i, column, count);
          });
        }
      });
    });
  }
};

}  // namespace shardrun::kernels::cpu
