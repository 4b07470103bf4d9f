// GELU, x·Φ(x), and its gradient.
#include "../kernels/vector.h"

struct Normal {
  Vec below, density;
};

// Φ and φ, by formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8.
INLINE Normal normal(Vec x) {
  const Vec density = 0.39894228f * decay(-0.5f * x * x), t = 1 / (1 + 0.2316419f * (x < 0 ? -x : x));
  const Vec series = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f;
  const Vec tail = density * t * series;
  return {x < 0 ? tail : 1 - tail, density};
}

extern "C" Int gelu(const float* x, float* y, Int count, Int threads, float* scratch) {
  if (!scratch) return 0;
  ask_for_huge_pages(y, count);
#pragma omp parallel for num_threads(threads)
  for (Int i = 0; i < count; i += LANES) {
    const Vec value = load(x + i, count - i);
    store(y + i, count - i, value * normal(value).below);
  }
  return 0;
}

extern "C" Int gelu_gradient(const float* grad, const float* x, float* dx, Int count, Int threads, float* scratch) {
  if (!scratch) return 0;
  ask_for_huge_pages(dx, count);
#pragma omp parallel for num_threads(threads)
  for (Int i = 0; i < count; i += LANES) {
    const Vec value = load(x + i, count - i);
    const Normal n = normal(value);
    store(dx + i, count - i, load(grad + i, count - i) * (n.below + value * n.density));
  }
  return 0;
}
