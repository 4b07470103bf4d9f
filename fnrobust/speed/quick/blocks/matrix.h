// The product of two float matrices on one thread, and the tiles that the 8-bit product shares.
//
// The right matrix is copied into panels of COLUMNS columns. A tile of the result, ROWS by COLUMNS,
// stays in registers while it runs down one panel. An entry's sum has the same order in any tile,
// so neither the batch nor the number of threads changes a bit.
#pragma once
#include <type_traits>

#include "../kernels/vector.h"

constexpr int ROWS = 6, VECTORS = LANES == 16 ? 4 : 2, COLUMNS = VECTORS * LANES;

// Entry (i, j) is at p[i·down + j·across].
struct Matrix {
  float* p;
  Int down, across;

  float& operator()(Int i, Int j) const { return p[i * down + j * across]; }
  Matrix from(Int i, Int j) const { return {&(*this)(i, j), down, across}; }
  Matrix transposed() const { return {p, across, down}; }
};

// `work(width)`, with the number of vectors that hold `columns` as a constant.
template <int WIDTH = VECTORS, typename Work>
INLINE void with_width(Int columns, Work work) {
  if constexpr (WIDTH > 1)
    if (columns <= (WIDTH - 1) * LANES) return with_width<WIDTH - 1>(columns, work);
  work(std::integral_constant<int, WIDTH>());
}

INLINE void transpose_4x4(Matrix from, float* to) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  Four v[4];
  UNROLLED for (int j = 0; j < 4; j++) v[j] = *(Four*)&from(0, j);
  const Four a = SHUFFLE(v[0], v[1], 0, 4, 1, 5), b = SHUFFLE(v[2], v[3], 0, 4, 1, 5);
  const Four c = SHUFFLE(v[0], v[1], 2, 6, 3, 7), d = SHUFFLE(v[2], v[3], 2, 6, 3, 7);
  *(Four*)to = SHUFFLE(a, b, 0, 1, 4, 5);
  *(Four*)(to + COLUMNS) = SHUFFLE(a, b, 2, 3, 6, 7);
  *(Four*)(to + 2 * COLUMNS) = SHUFFLE(c, d, 0, 1, 4, 5);
  *(Four*)(to + 3 * COLUMNS) = SHUFFLE(c, d, 2, 3, 6, 7);
}

// Copy `depth` rows of up to COLUMNS columns into a panel, and fill the rest of each with zeros.
static void fill_panel(Matrix b, Int depth, Int columns, float* panel) {
  if (b.across == 1) {
    for (Int k = 0; k < depth; k++)
      for (Int j = 0; j < COLUMNS; j += LANES)
        at(panel + k * COLUMNS + j) = j < columns ? load(&b(k, j), columns - j) : Vec{};
    return;
  }
  const Int whole_depth = b.down == 1 ? depth / 4 * 4 : 0, whole_columns = columns / 4 * 4;
  for (Int first = 0; first < whole_depth; first += 64)  // So much of a panel stays in cache.
    for (Int j = 0; j < whole_columns; j += 4)
      for (Int k = first; k < least(first + 64, whole_depth); k += 4)
        transpose_4x4(b.from(k, j), panel + k * COLUMNS + j);
  for (Int k = 0; k < depth; k++)
    for (Int j = k < whole_depth ? whole_columns : 0; j < COLUMNS; j++)
      panel[k * COLUMNS + j] = j < columns ? b(k, j) : 0;
}

// c = start + a·panel, for one tile. `start` may be c, a bias with no step down, or null.
template <int WIDTH>
__attribute__((noinline)) static void multiply_tile(Matrix a, const float* panel, Matrix start, Matrix c,
                                                    Int rows, Int depth, Int columns) {
  Vec sum[ROWS][WIDTH] = {};
  const float* row[ROWS];
  UNROLLED for (int i = 0; i < ROWS; i++) {
    row[i] = &a(least(i, rows - 1), 0);
    UNROLLED for (int v = 0; v < WIDTH; v++) __builtin_prefetch(&c(least(i, rows - 1), v * LANES), 1);
  }
  _Pragma("GCC unroll 2") for (Int k = 0; k < depth; k++, panel += COLUMNS) {
    UNROLLED for (int i = 0; i < ROWS; i++)
      UNROLLED for (int v = 0; v < WIDTH; v++) sum[i][v] += row[i][k * a.across] * at(panel + v * LANES);
  }
  Vec done[ROWS][WIDTH];  // Indexing `sum` by a variable would take it out of the registers.
  UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < WIDTH; v++) done[i][v] = sum[i][v];
  for (Int i = 0; i < rows; i++)
    UNROLLED for (int v = 0; v < WIDTH; v++) {
      const Int j = v * LANES;
      store(&c(i, j), columns - j, start.p ? done[i][v] + load(&start(i, j), columns - j) : done[i][v]);
    }
}

// The panels of one block fill half of a small second-level cache.
constexpr Int BLOCK_DEPTH = 384, BLOCK_COLUMNS = 192, BLOCK_ROWS = 48;
constexpr Int MULTIPLY_SCRATCH = BLOCK_DEPTH * (BLOCK_COLUMNS + BLOCK_ROWS);

// c = a·b + bias. The rows of c are contiguous, and the bias may be null.
static void multiply(Matrix a, Matrix b, float* bias, Matrix c, Int rows, Int depth, Int columns,
                     float* scratch) {
  float *panels = scratch, *copied = scratch + BLOCK_DEPTH * BLOCK_COLUMNS;
  const Int step = parts(depth, parts(depth, BLOCK_DEPTH));
  for (Int left = 0; left < columns; left += BLOCK_COLUMNS)
    for (Int k = 0; k < depth; k += step) {
      const Int right = least(left + BLOCK_COLUMNS, columns), deep = least(step, depth - k);
      for (Int j = left; j < right; j += COLUMNS)
        fill_panel(b.from(k, j), deep, least(COLUMNS, right - j), panels + (j - left) * deep);
      for (Int top = 0; top < rows; top += BLOCK_ROWS) {
        const Int high = least(BLOCK_ROWS, rows - top);
        Matrix block = a.from(top, k);
        if (a.down == 1) {  // Each step along a row would touch a new page.
          for (Int d = 0; d < deep; d++)
            for (Int i = 0; i < high; i += LANES) at(copied + d * BLOCK_ROWS + i) = load(&block(i, d), high - i);
          block = {copied, 1, BLOCK_ROWS};
        }
        for (Int i = 0; i < high; i += ROWS)
          for (Int j = left; j < right; j += COLUMNS) {
            const Matrix tile = c.from(top + i, j);
            const Matrix start = k > 0 ? tile : Matrix{bias ? bias + j : nullptr, 0, 1};
            with_width(right - j, [&](auto width) {
              multiply_tile<width>(block.from(i, 0), panels + (j - left) * deep, start, tile,
                                   least(ROWS, high - i), deep, right - j);
            });
          }
      }
    }
}
