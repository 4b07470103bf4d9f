// A matrix product in float32, which serves a linear layer and both of its gradients.
#include <numeric>

#include "matrix.h"

// c = a·b + bias, where c is contiguous.
extern "C" Int product(float* a, Int a_down, Int a_across, float* b, Int b_down, Int b_across, float* bias,
                       float* c, Int rows, Int depth, Int columns, Int threads, float* scratch) {
  if (!scratch) return threads * MULTIPLY_SCRATCH;
  ask_for_huge_pages(c, rows * columns);
  const Int blocks = parts(columns, BLOCK_COLUMNS), bands = threads / std::gcd(blocks, threads);
  const Int band_rows = parts(parts(rows, bands), ROWS) * ROWS;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Int task = 0; task < blocks * bands; task++) {
    const Int i = task / blocks * band_rows, j = task % blocks * BLOCK_COLUMNS;
    if (i >= rows) continue;
    multiply(Matrix{a, a_down, a_across}.from(i, 0), Matrix{b, b_down, b_across}.from(0, j),
             bias ? bias + j : nullptr, Matrix{c, columns, 1}.from(i, j), least(band_rows, rows - i), depth,
             least(BLOCK_COLUMNS, columns - j), scratch + omp_get_thread_num() * MULTIPLY_SCRATCH);
  }
  return 0;
}
