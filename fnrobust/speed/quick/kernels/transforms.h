// Winograd's minimal filtering algorithms for three taps and a padding of one.
//
// In one dimension a tile of outputs is A·((G·w) ⊙ (B·d)), where d holds IN inputs from position
// STEP·tile + START. That takes P multiplications. In two, each matrix acts on rows and columns.
#pragma once
#include "vector.h"

// Stride 1: F(4, 3) at the points 0, ±1, ±2 and ∞. A tile takes 36 products, and not 144.
struct Same {
  static constexpr int IN = 6, P = 6, OUT = 4, STEP = 4, START = -1;
  static constexpr float B[P][IN] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                                     {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
  static constexpr float G[P][3] = {{1 / 4., 0, 0},
                                    {-1 / 6., -1 / 6., -1 / 6.},
                                    {-1 / 6., 1 / 6., -1 / 6.},
                                    {1 / 24., 1 / 12., 1 / 6.},
                                    {1 / 24., -1 / 12., 1 / 6.},
                                    {0, 0, 1}};
  static constexpr float A[OUT][P] = {
      {1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};
};

// Stride 2: the outer taps see every other input, which is F(4, 2) at 0, ±1, 2 and ∞. The middle
// tap multiplies the four inputs between. A tile takes 81 products, and not 144.
struct Down {
  static constexpr int IN = 9, P = 9, OUT = 4, STEP = 8, START = -1;
  static constexpr float B[P][IN] = {
      {2, 0, -1, 0, -2, 0, 1, 0, 0}, {0, 0, -2, 0, -1, 0, 1, 0, 0}, {0, 0, 2, 0, -3, 0, 1, 0, 0},
      {0, 0, -1, 0, 0, 0, 1, 0, 0},  {0, 0, 2, 0, -1, 0, -2, 0, 1}, {0, 1, 0, 0, 0, 0, 0, 0, 0},
      {0, 0, 0, 1, 0, 0, 0, 0, 0},   {0, 0, 0, 0, 0, 1, 0, 0, 0},   {0, 0, 0, 0, 0, 0, 0, 1, 0}};
  static constexpr float G[P][3] = {
      {.5, 0, 0}, {-.5, 0, -.5}, {-1 / 6., 0, 1 / 6.}, {1 / 6., 0, 1 / 3.}, {0, 0, 1},
      {0, 1, 0},  {0, 1, 0},     {0, 1, 0},            {0, 1, 0}};
  static constexpr float A[OUT][P] = {{1, 1, 1, 1, 0, 1, 0, 0, 0},
                                      {0, 1, -1, 2, 0, 0, 1, 0, 0},
                                      {0, 1, 1, 4, 0, 0, 0, 1, 0},
                                      {0, 1, -1, 8, 1, 0, 0, 0, 1}};
};

// With the taps reversed, the transpose of Down: the same parts fill alternate outputs.
struct Up {
  static constexpr int IN = 5, P = 9, OUT = 8, STEP = 4, START = 0;
  static constexpr float B[P][IN] = {{2, -1, -2, 1, 0}, {0, -2, -1, 1, 0}, {0, 2, -3, 1, 0},
                                     {0, -1, 0, 1, 0},  {0, 2, -1, -2, 1}, {1, 0, 0, 0, 0},
                                     {0, 1, 0, 0, 0},   {0, 0, 1, 0, 0},   {0, 0, 0, 1, 0}};
  static constexpr auto& G = Down::G;
  static constexpr float A[OUT][P] = {
      {0, 0, 0, 0, 0, 1, 0, 0, 0}, {1, 1, 1, 1, 0, 0, 0, 0, 0}, {0, 0, 0, 0, 0, 0, 1, 0, 0},
      {0, 1, -1, 2, 0, 0, 0, 0, 0}, {0, 0, 0, 0, 0, 0, 0, 1, 0}, {0, 1, 1, 4, 0, 0, 0, 0, 0},
      {0, 0, 0, 0, 0, 0, 0, 0, 1}, {0, 1, -1, 8, 1, 0, 0, 0, 0}};
};

// out = M·in, or with FLIP Mᵀ·in. Once this is unrolled, the zeros and ones of M cost nothing.
template <const auto& M, bool FLIP, int ROWS, int COLUMNS>
INLINE void times(const Vec (&in)[COLUMNS], Vec (&out)[ROWS]) {
  UNROLLED for (int i = 0; i < ROWS; i++) {
    bool begun = false;
    UNROLLED for (int j = 0; j < COLUMNS; j++) {
      float m;
      if constexpr (FLIP) m = M[j][i];
      else m = M[i][j];
      if (m != 0) out[i] = begun ? out[i] + m * in[j] : m * in[j], begun = true;
    }
  }
}

// The two that matter most, with their common terms shared.
template <>
INLINE void times<Same::B, false>(const Vec (&d)[6], Vec (&out)[6]) {
  const Vec a = d[4] - 4 * d[2], b = d[3] - 4 * d[1], c = d[4] - d[2], e = d[3] - d[1];
  out[0] = 4 * (d[0] - d[2]) + c, out[5] = (d[5] - d[3]) - 4 * e;
  out[1] = a + b, out[2] = a - b, out[3] = c + 2 * e, out[4] = c - 2 * e;
}

template <>
INLINE void times<Same::A, false>(const Vec (&m)[6], Vec (&out)[4]) {
  const Vec p = m[1] + m[2], q = m[1] - m[2], r = m[3] + m[4], s = m[3] - m[4];
  out[0] = m[0] + p + r, out[1] = q + 2 * s, out[2] = p + 4 * r, out[3] = q + 8 * s + m[5];
}

// M·X·Mᵀ, where `get(i, j)` reads X, and `put(i, j, value)` takes the result.
template <const auto& M, bool FLIP, int ROWS, int COLUMNS, class Get, class Put>
INLINE void transform(Get get, Put put) {
  Vec half[ROWS][COLUMNS], in[COLUMNS], out[ROWS];
  auto column = [&](int j) __attribute__((always_inline)) {
    UNROLLED for (int i = 0; i < COLUMNS; i++) in[i] = get(i, j);
    times<M, FLIP>(in, out);
    UNROLLED for (int i = 0; i < ROWS; i++) half[i][j] = out[i];
  };
  auto row = [&](int i) __attribute__((always_inline)) {
    times<M, FLIP>(half[i], out);
    UNROLLED for (int j = 0; j < ROWS; j++) put(i, j, out[j]);
  };
  if constexpr (ROWS <= 6 && COLUMNS <= 6) {  // Unrolling the larger ones gains nothing.
    UNROLLED for (int j = 0; j < COLUMNS; j++) column(j);
    UNROLLED for (int i = 0; i < ROWS; i++) row(i);
  } else {
    for (int j = 0; j < COLUMNS; j++) column(j);
    for (int i = 0; i < ROWS; i++) row(i);
  }
}
