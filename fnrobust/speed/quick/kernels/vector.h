// Vectors of floats, in the extension that GCC and Clang share. The build defines LANES.
#pragma once
#include <omp.h>
#include <sys/mman.h>

#include <cstdint>

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLLED _Pragma("GCC unroll 16")

using Int = int64_t;
typedef float Vec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

constexpr Int least(Int a, Int b) { return a < b ? a : b; }
constexpr Int parts(Int whole, Int part) { return (whole + part - 1) / part; }

// A large tensor is often mapped afresh, and faulting its small pages in takes as long as a layer.
INLINE void ask_for_huge_pages(const float* p, Int count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t PAGE = 2 << 20;
  const uintptr_t begin = (uintptr_t(p) + PAGE - 1) / PAGE * PAGE, end = uintptr_t(p + count) / PAGE * PAGE;
  if (end > begin + PAGE) madvise((void*)begin, end - begin, MADV_HUGEPAGE);
#endif
}

INLINE Vec& at(const float* p) { return *(Vec*)p; }

// Out of line, because hundreds of copies would double the time to build.
static __attribute__((noinline)) Vec load_part(const float* p, Int count) {
  Vec v = {};
  UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count) v[i] = p[i];
  return v;
}

static __attribute__((noinline)) void store_part(float* p, Int count, Vec v) {
  UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count) p[i] = v[i];
}

// These two touch only `count` floats, which may be more or fewer than a vector holds.
INLINE Vec load(const float* p, Int count) {
  return __builtin_expect(count >= LANES, 1) ? at(p) : load_part(p, count);
}

INLINE void store(float* p, Int count, Vec v) {
  if (__builtin_expect(count >= LANES, 1)) at(p) = v;
  else store_part(p, count, v);
}

// `v`, but zero where `gate` is at most zero. A NaN passes, as it does through torch's ReLU.
INLINE Vec gated(Vec v, Vec gate) {
  const auto shut = gate <= Vec{};
  return (Vec)((decltype(shut))v & ~shut);
}

INLINE bool has_nan(Vec v) {
  bool found = false;
  UNROLLED for (int i = 0; i < LANES; i++) found |= v[i] != v[i];
  return found;
}

// exp(t) for |t| ≤ 80: 2ⁿ·exp(rest) for the nearest n, with a series for the rest.
INLINE Vec exponential(Vec t) {
  constexpr float ROUNDER = 3 << 22;  // Adding this leaves n in the lowest bits.
  const Vec shifted = t * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  const Vec rest = t - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts.
  Vec sum = rest * (1.f / 720) + 1.f / 120;
  sum = (((sum * rest + 1.f / 24) * rest + 1.f / 6) * rest + 0.5f) * rest + 1;
  typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));
  return (Vec)((Bits)(sum * rest + 1) + ((Bits)shifted << 23));
}

// 1/(1 + exp(−v)).
INLINE Vec sigmoid(Vec v) {
  const Vec far = Vec{} + 80, below = -v < far ? -v : far, t = below > -far ? below : -far;
  return gated(1 / (1 + exponential(t)), far - t);
}

// exp(t) for t ≤ 0. It is zero below −40, so that its products are not subnormal, which is slow.
INLINE Vec decay(Vec t) { return t >= -40 ? exponential(t) : t < -40 ? Vec{} : t; }

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (decltype(a < b)){__VA_ARGS__})
#endif

// Combine all lanes, in pairs.
template <typename Combine>
INLINE float across_lanes(Vec v, Combine combine) {
#if LANES == 16
  v = combine(v, SHUFFLE(v, v, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7));
  v = combine(v, SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11));
#elif LANES == 8
  v = combine(v, SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3));
#endif
  return combine(combine(v[0], v[1]), combine(v[2], v[3]));
}

INLINE float sum_of_lanes(Vec v) { return across_lanes(v, [](auto a, auto b) { return a + b; }); }
INLINE float largest_lane(Vec v) { return across_lanes(v, [](auto a, auto b) { return a > b ? a : b; }); }
