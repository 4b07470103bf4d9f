// softmax(scale·q·kᵀ)·v and its gradients. A thread takes one head of one image at a time, whose
// weights stay in its cache. They are computed again for the gradients, and so need no memory.
#include "matrix.h"

// A tensor of images × heads × tokens × features, as its address and its four strides.
struct Heads {
  float* p;
  Int strides[4];

  Matrix of(Int head, Int heads) const {
    return {p + head / heads * strides[0] + head % heads * strides[1], strides[2], strides[3]};
  }
};

// Each row of `weights` is padded to whole vectors, with zeros.
static void softmax_weights(Matrix q, Matrix k, Matrix weights, float scale, Int queries, Int keys, Int features,
                            float* scratch) {
  multiply(q, k.transposed(), nullptr, weights, queries, features, keys, scratch);
  for (Int i = 0; i < queries; i++)
    for (Int j = keys; j < weights.down; j++) weights(i, j) = -__builtin_inff();
  for (Int i = 0; i < queries; i++) {
    float* row = &weights(i, 0);
    Vec highs = at(row), sums = {};
    for (Int j = LANES; j < keys; j += LANES) highs = at(row + j) > highs ? at(row + j) : highs;
    const float high = largest_lane(highs);
    for (Int j = 0; j < keys; j += LANES) sums += at(row + j) = decay((at(row + j) - high) * scale);
    const float factor = 1 / sum_of_lanes(sums);
    for (Int j = 0; j < keys; j += LANES) at(row + j) *= factor;
  }
}

// `t` holds q, k, v and the output, whose features are contiguous. The scale is positive.
extern "C" Int attention(const Heads* t, double scale, Int images, Int heads, Int queries, Int keys, Int features,
                         Int threads, float* scratch) {
  const Int pitch = parts(keys, LANES) * LANES, own = MULTIPLY_SCRATCH + queries * pitch;
  if (!scratch) return threads * own;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Int h = 0; h < images * heads; h++) {
    float* space = scratch + omp_get_thread_num() * own;
    const Matrix weights{space + MULTIPLY_SCRATCH, pitch, 1};
    softmax_weights(t[0].of(h, heads), t[1].of(h, heads), weights, scale, queries, keys, features, space);
    multiply(weights, t[2].of(h, heads), nullptr, t[3].of(h, heads), queries, keys, features, space);
  }
  return 0;
}

// `t` holds q, k, v, the output's gradient, and then those of q, k and v.
extern "C" Int attention_gradients(const Heads* t, double scale, Int images, Int heads, Int queries, Int keys,
                                   Int features, Int threads, float* scratch) {
  const Int pitch = parts(keys, LANES) * LANES, own = MULTIPLY_SCRATCH + 2 * queries * pitch;
  if (!scratch) return threads * own;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Int h = 0; h < images * heads; h++) {
    float* space = scratch + omp_get_thread_num() * own;
    const Matrix q = t[0].of(h, heads), k = t[1].of(h, heads), v = t[2].of(h, heads), grad = t[3].of(h, heads);
    const Matrix weights{space + MULTIPLY_SCRATCH, pitch, 1}, dscores = weights.from(queries, 0);
    softmax_weights(q, k, weights, scale, queries, keys, features, space);
    multiply(grad, v.transposed(), nullptr, dscores, queries, features, keys, space);
    for (Int i = 0; i < queries; i++)
      for (Int j = keys; j < pitch; j++) dscores(i, j) = 0;
    for (Int i = 0; i < queries; i++) {
      float *w = &weights(i, 0), *d = &dscores(i, 0);
      Vec sums = {};
      for (Int j = 0; j < keys; j += LANES) sums += at(w + j) * at(d + j);
      const float mean = sum_of_lanes(sums);
      for (Int j = 0; j < keys; j += LANES) at(d + j) = at(w + j) * (at(d + j) - mean) * float(scale);
    }
    multiply(dscores, k, nullptr, t[4].of(h, heads), queries, keys, features, space);
    multiply(dscores.transposed(), q, nullptr, t[5].of(h, heads), keys, queries, features, space);
    multiply(weights.transposed(), grad, nullptr, t[6].of(h, heads), keys, queries, features, space);
  }
  return 0;
}
