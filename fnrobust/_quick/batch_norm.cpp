// Batch norm with an optional ReLU, over a matrix that has a row for each pixel.
//
// Sums go over runs of RUN rows in float32, and over the runs, in order, in float64. So they do
// not depend on the threads.
#include "vector.h"

constexpr Int RUN = 64, BANDS = 64, PARALLEL = 1 << 15;

// sums[0 or 1][c] = the sum over the rows of both terms of `terms(offset, c, count, first, second)`.
// `scratch` holds BANDS×2×channels.
template <class Terms>
INLINE void column_sums(Int rows, Int channels, Int threads, double* scratch, Terms terms) {
  const Int band = parts(parts(rows, RUN), BANDS) * RUN, bands = parts(rows, band);
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * channels > PARALLEL)
  for (Int b = 0; b < bands; b++) {
    double* own = scratch + b * 2 * channels;
    float run[2][channels + LANES];
    for (Int c = 0; c < 2 * channels; c++) own[c] = 0;
    for (Int start = b * band; start < least(rows, (b + 1) * band); start += RUN) {
      for (Int c = 0; c < channels; c += LANES) at(run[0] + c) = at(run[1] + c) = Vec{};
      for (Int r = start; r < least(rows, start + RUN); r++)
        for (Int c = 0; c < channels; c += LANES)
          terms(r * channels + c, c, channels - c, at(run[0] + c), at(run[1] + c));
      for (Int c = 0; c < channels; c++) own[c] += run[0][c], own[channels + c] += run[1][c];
    }
  }
  for (Int b = 1; b < bands; b++)
    for (Int c = 0; c < 2 * channels; c++) scratch[c] += scratch[b * 2 * channels + c];
}

// y = `value(offset, c, count)` everywhere.
template <class Value>
INLINE void fill(float* y, Int rows, Int channels, Int threads, Value value) {
  ask_for_huge_pages(y, rows * channels);
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * channels > PARALLEL) firstprivate(value)
  for (Int r = 0; r < rows; r++)
    for (Int c = 0; c < channels; c += LANES)
      store(y + r * channels + c, channels - c, value(r * channels + c, c, channels - c));
}

// The map x·scale + shift of each channel, padded to whole vectors.
#define LAYER const float *mean, const float *variance, const float *weight, const float *bias, double eps, Int relu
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
  column_sums(rows, channels, threads, scratch, [=](Int i, Int c, Int count, Vec& first, Vec& second) {
    const Vec away = load(x + i, count) - load(mean + c, count);
    first += away, second += away * away;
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
  fill(y, rows, channels, threads, [=](Int i, Int c, Int count) {
    const Vec v = load(x + i, count) * at(scale + c) + at(shift + c);
    return relu ? gated(v, v) : v;
  });
  return 0;
}

// `own` says that the statistics are those of x. Without that, dweight and dbias may be missing.
extern "C" Int normalize_gradient(const float* dy, const float* x, LAYER, Int own, float* dx, float* dweight,
                                  float* dbias, SIZES, double* scratch) {
  if (!scratch) return 4 * BANDS * channels;
  AFFINE
  float *slope = table[3], *offset = table[4];
  auto passed = [=](Int i, Int c, Int count, Vec input) {
    const Vec g = load(dy + i, count);
    return relu ? gated(g, input * at(scale + c) + at(shift + c)) : g;
  };
  if (dweight) {
    column_sums(rows, channels, threads, scratch, [=](Int i, Int c, Int count, Vec& first, Vec& second) {
      const Vec input = load(x + i, count), g = passed(i, c, count, input);
      first += g, second += g * (input - at(centre + c));
    });
    for (Int c = 0; c < channels + LANES; c++) {
      const Int i = least(c, channels - 1);
      dbias[i] = scratch[i], dweight[i] = scratch[channels + i] / __builtin_sqrt(variance[i] + eps);
      offset[c] = scratch[i] / rows, slope[c] = scratch[channels + i] / rows / (variance[i] + eps);
    }
  }
  fill(dx, rows, channels, threads, [=](Int i, Int c, Int count) {
    const Vec input = load(x + i, count), g = passed(i, c, count, input);
    return at(scale + c) * (own ? g - at(offset + c) - (input - at(centre + c)) * at(slope + c) : g);
  });
  return 0;
}
