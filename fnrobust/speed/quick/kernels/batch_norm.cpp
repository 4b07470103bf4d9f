// Batch norm with an optional activation and pooling, over a matrix with a row for each pixel.
//
// Sums go over runs of RUN rows in float32, and over the runs, in order, in float64. So they do
// not depend on the threads.
#include "vector.h"

constexpr Int RUN = 64, BANDS = 64, PARALLEL = 1 << 15;

enum Activation { NONE, RELU, SILU };

INLINE Vec activated(Int activation, Vec v) {
  return activation == SILU ? v * sigmoid(v) : activation == RELU ? gated(v, v) : v;
}

// The gradient at `v`, from `g`, which is that of its activation.
INLINE Vec pulled_back(Int activation, Vec g, Vec v) {
  if (activation != SILU) return activation == RELU ? gated(g, v) : g;
  const Vec s = sigmoid(v);
  return g * s * (1 + v * (1 - s));
}

// Averaging over cells of 2×2 pixels, in images whose sides are even. A width of 0 means none.
struct Pooling {
  Int width;
  INLINE Int cell(Int pixel) const { return width ? pixel / width / 2 * (width / 2) + pixel % width / 2 : pixel; }
  INLINE Int corner(Int cell) const { return width ? 4 * cell - cell % (width / 2) * 2 : cell; }
};

// sums[0 or 1][c] = the sum over the rows of both terms of `terms(row)(c, count, first, second)`.
// `scratch` holds BANDS×2×channels.
template <class Terms>
INLINE void column_sums(Int rows, Int channels, Int threads, double* scratch, Terms terms) {
  const Int band = parts(parts(rows, RUN), BANDS) * RUN, bands = parts(rows, band);
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * channels > PARALLEL) firstprivate(terms)
  for (Int b = 0; b < bands; b++) {
    double* own = scratch + b * 2 * channels;
    float run[2][channels + LANES];
    for (Int c = 0; c < 2 * channels; c++) own[c] = 0;
    for (Int start = b * band; start < least(rows, (b + 1) * band); start += RUN) {
      for (Int c = 0; c < channels; c += LANES) at(run[0] + c) = at(run[1] + c) = Vec{};
      for (Int r = start; r < least(rows, start + RUN); r++) {
        const auto add = terms(r);
        for (Int c = 0; c < channels; c += LANES) add(c, channels - c, at(run[0] + c), at(run[1] + c));
      }
      for (Int c = 0; c < channels; c++) own[c] += run[0][c], own[channels + c] += run[1][c];
    }
  }
  for (Int b = 1; b < bands; b++)
    for (Int c = 0; c < 2 * channels; c++) scratch[c] += scratch[b * 2 * channels + c];
}

// y = `value(row)(c, count)` everywhere.
template <class Value>
INLINE void fill(float* y, Int rows, Int channels, Int threads, Value value) {
  ask_for_huge_pages(y, rows * channels);
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * channels > PARALLEL) firstprivate(value)
  for (Int r = 0; r < rows; r++) {
    const auto of_row = value(r);
    for (Int c = 0; c < channels; c += LANES) store(y + r * channels + c, channels - c, of_row(c, channels - c));
  }
}

// The map x·scale + shift of each channel, padded to whole vectors.
#define LAYER \
  const float *mean, const float *variance, const float *weight, const float *bias, double eps, Int activation, Int width
#define SIZES Int rows, Int channels, Int threads
#define AFFINE                                                              \
  float table[5][channels + LANES];                                         \
  float *scale = table[0], *shift = table[1], *centre = table[2];           \
  for (Int c = 0; c < channels + LANES; c++) {                              \
    const Int i = least(c, channels - 1);                                   \
    scale[c] = (weight ? weight[i] : 1) / __builtin_sqrt(variance[i] + eps); \
    shift[c] = (bias ? bias[i] : 0) - mean[i] * scale[c], centre[c] = mean[i]; \
  }

// The mean and the biased variance. They are taken about the mean of a sample of the rows,
// because E[x²] − E[x]² cancels when the mean is large.
extern "C" Int moments(const float* x, float* mean, float* variance, SIZES, double* scratch) {
  if (!scratch) return 4 * BANDS * channels;
  const Int sample = least(rows, RUN);
  for (Int c = 0; c < channels; c += LANES) {
    Vec sum = {};
    for (Int i = 0; i < sample; i++) sum += load(x + i * rows / sample * channels + c, channels - c);
    store(mean + c, channels - c, sum / float(sample));
  }
  column_sums(rows, channels, threads, scratch, [=](Int r) {
    return [=](Int c, Int count, Vec& first, Vec& second) INLINED {
      const Vec away = load(x + r * channels + c, count) - load(mean + c, count);
      first += away, second += away * away;
    };
  });
  for (Int c = 0; c < channels; c++) {
    const double away = scratch[c] / rows, spread = scratch[channels + c] / rows - away * away;
    mean[c] += away, variance[c] = spread < 0 ? 0 : spread;
  }
  return 0;
}

extern "C" Int normalize(const float* x, LAYER, float* y, SIZES, double* scratch) {
  if (!scratch) return 0;
  AFFINE
  fill(y, width ? rows / 4 : rows, channels, threads, [=](Int r) {
    const float* corner = x + Pooling{width}.corner(r) * channels;
    return [=](Int c, Int count) INLINED {
      const auto pixel = [=](Int offset) INLINED {
        return activated(activation, load(corner + offset * channels + c, count) * at(scale + c) + at(shift + c));
      };
      return width ? (pixel(0) + pixel(1) + pixel(width) + pixel(width + 1)) * 0.25f : pixel(0);
    };
  });
  return 0;
}

// `own` says that the statistics are those of x. Without that, dweight and dbias may be missing.
extern "C" Int normalize_gradient(const float* dy, const float* x, LAYER, Int own, float* dx, float* dweight,
                                  float* dbias, SIZES, double* scratch) {
  if (!scratch) return 4 * BANDS * channels;
  AFFINE
  float *slope = table[3], *offset = table[4];
  const auto passed = [=](Int cell, Int c, Int count, Vec input) INLINED {
    const Vec g = load(dy + cell * channels + c, count);
    return pulled_back(activation, width ? g * 0.25f : g, input * at(scale + c) + at(shift + c));
  };
  if (dweight) {
    column_sums(rows, channels, threads, scratch, [=](Int r) {
      return [=, cell = Pooling{width}.cell(r)](Int c, Int count, Vec& first, Vec& second) INLINED {
        const Vec input = load(x + r * channels + c, count), g = passed(cell, c, count, input);
        first += g, second += g * (input - at(centre + c));
      };
    });
    for (Int c = 0; c < channels + LANES; c++) {
      const Int i = least(c, channels - 1);
      dbias[i] = scratch[i], dweight[i] = scratch[channels + i] / __builtin_sqrt(variance[i] + eps);
      offset[c] = scratch[i] / rows, slope[c] = scratch[channels + i] / rows / (variance[i] + eps);
    }
  }
  fill(dx, rows, channels, threads, [=](Int r) {
    return [=, cell = Pooling{width}.cell(r)](Int c, Int count) INLINED {
      const Vec input = load(x + r * channels + c, count), g = passed(cell, c, count, input);
      return at(scale + c) * (own ? g - at(offset + c) - (input - at(centre + c)) * at(slope + c) : g);
    };
  });
  return 0;
}
