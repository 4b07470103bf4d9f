// A matrix product in 8-bit integers, from floats to floats.
//
// A row of the left matrix becomes step·(byte − zero), with 255 steps across its range. A column of
// the right one becomes scale·(signed byte). Four bytes that follow each other in a sum make a word.
#include <immintrin.h>

#include "matrix.h"

typedef int32_t Words __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));

#ifdef __AVX512VNNI__
constexpr float LARGEST_WEIGHT = 127;
#else
constexpr float LARGEST_WEIGHT = 63;  // Pairs of products are summed in 16 bits: 2·255·63 < 2¹⁵.
#endif

// To each lane of `sum`, add the four products of the bytes of `a` with the signed bytes of `b`.
// The assembly keeps GCC from moving the sums between registers, which would halve the speed.
INLINE void add_products(Words& sum, Words a, Words b) {
#ifdef __AVX512VNNI__
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  Words pairs;
  asm("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
      : "+v"(sum), "=&v"(pairs)
      : "v"(a), "vm"(b), "v"(Words{} + 0x10001));
#endif
}

// The nearest integers, for values below 2²².
INLINE Words rounded(Vec v) {
  const Vec rounder = Vec{} + float(3 << 22);
  return (Words)(v + rounder) - (Words)rounder;
}

INLINE void store_bytes(uint8_t* to, Words values) {
#if LANES == 16
  _mm_storeu_si128((__m128i*)to, _mm512_cvtusepi32_epi8(_mm512_max_epi32((__m512i)values, __m512i{})));
#else
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                         _mm256_extracti128_si256((__m256i)values, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packus_epi16(halves, halves));
#endif
}

constexpr float TINY = 1e-35f;  // The least step, whose reciprocal is still finite.

// A packed panel has a row of words for every four of the matrix's rows. Then come a row with each
// column's scale and one with the sum of its integers.
constexpr Int panel_size(Int depth) { return (parts(depth, 4) + 2) * COLUMNS; }

extern "C" Int int8_packed_size(Int depth, Int columns) { return parts(columns, COLUMNS) * panel_size(depth); }

extern "C" Int int8_pack(float* b, Int down, Int across, float* packed, Int depth, Int columns, Int threads,
                         float* scratch) {
  if (!scratch) return threads * depth * COLUMNS;
  const Int words = parts(depth, 4);
#pragma omp parallel for num_threads(threads)
  for (Int j = 0; j < columns; j += COLUMNS) {
    float *floats = scratch + omp_get_thread_num() * depth * COLUMNS, *panel = packed + j / COLUMNS * panel_size(depth);
    fill_panel(Matrix{b, down, across}.from(0, j), depth, least(COLUMNS, columns - j), floats);
    for (Int v = 0; v < COLUMNS; v += LANES) {
      Vec largest = Vec{} + TINY * LARGEST_WEIGHT, nan_if_not_finite = {};
      for (Int k = 0; k < depth; k++) {
        const Vec value = at(floats + k * COLUMNS + v), size = value < 0 ? -value : value;
        largest = size > largest ? size : largest;
        nan_if_not_finite += value * 0;
      }
      const Vec factor = LARGEST_WEIGHT / largest;
      Words total = {};
      for (Int w = 0; w < words; w++) {
        Bits word = {};
        UNROLLED for (int byte = 0; byte < 4; byte++) {
          if (4 * w + byte >= depth) break;
          const Words whole = rounded(at(floats + (4 * w + byte) * COLUMNS + v) * factor);
          word |= ((Bits)whole & 255) << 8 * byte;
          total += whole;
        }
        at(panel + w * COLUMNS + v) = (Vec)word;
      }
      at(panel + words * COLUMNS + v) = largest / LARGEST_WEIGHT + nan_if_not_finite;
      at(panel + (words + 1) * COLUMNS + v) = (Vec)total;
    }
  }
  return 0;
}

struct Range {
  float step;  // NaN if the row is not finite.
  int32_t zero;
};

// Writes whole vectors, so `bytes` needs room up to the next multiple of LANES.
INLINE Range quantize_row(const float* row, Int depth, uint8_t* bytes) {
  Vec lows = {}, highs = {}, nan_if_not_finite = {};
  for (Int k = 0; k < depth; k += LANES) {
    const Vec value = load(row + k, depth - k);
    lows = value < lows ? value : lows;
    highs = value > highs ? value : highs;
    nan_if_not_finite += value * 0;
  }
  const float low = -largest_lane(-lows), step = (largest_lane(highs) - low) / 255 + TINY, factor = 1 / step;
  const int32_t zero = rounded(Vec{} - low * factor)[0];
  for (Int k = 0; k < depth; k += LANES) store_bytes(bytes + k, rounded(load(row + k, depth - k) * factor) + zero);
  return {step + sum_of_lanes(nan_if_not_finite), zero};
}

typedef int32_t Word __attribute__((may_alias));

template <int WIDTH>
__attribute__((noinline)) static void multiply_bytes(const Word* a, Int down, const Range* ranges, const float* panel,
                                                     const float* bias, Matrix c, Int rows, Int words, Int columns) {
  Words sum[ROWS][WIDTH] = {};
  const Word* row[ROWS];
  UNROLLED for (int i = 0; i < ROWS; i++) {
    row[i] = a + least(i, rows - 1) * down;
    UNROLLED for (int v = 0; v < WIDTH; v++) __builtin_prefetch(&c(least(i, rows - 1), v * LANES), 1);
  }
  for (Int w = 0; w < words; w++, panel += COLUMNS) {
    UNROLLED for (int i = 0; i < ROWS; i++) {
      const Words word = Words{} + row[i][w];
      UNROLLED for (int v = 0; v < WIDTH; v++) add_products(sum[i][v], word, *(Words*)(panel + v * LANES));
    }
  }
  Words done[ROWS][WIDTH];
  UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < WIDTH; v++) done[i][v] = sum[i][v];
  for (Int v = 0, j = 0; v < WIDTH; v++, j += LANES) {
    const Vec scale = at(panel + j), shift = bias ? load(bias + j, columns - j) : Vec{};
    const Words total = (Words)at(panel + COLUMNS + j);
    for (Int i = 0; i < rows; i++) {
      const Vec whole = __builtin_convertvector(done[i][v] - total * ranges[i].zero, Vec);
      store(&c(i, j), columns - j, whole * scale * ranges[i].step + shift);
    }
  }
}

// c ≈ a·b + bias, where a and c are contiguous and `packed` is from `int8_pack`.
extern "C" Int int8_product(float* a, float* packed, float* bias, float* c, Int rows, Int depth, Int columns,
                            Int threads, float* scratch) {
  const Int down = parts(depth, 64) * 16 + 16;  // In words. The extra ones spread the rows over the cache.
  if (!scratch) return threads * BLOCK_ROWS * down;
  ask_for_huge_pages(c, rows * columns);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Int top = 0; top < rows; top += BLOCK_ROWS) {
    Word* bytes = (Word*)scratch + omp_get_thread_num() * BLOCK_ROWS * down;
    const Int high = least(BLOCK_ROWS, rows - top);
    Range ranges[BLOCK_ROWS];
    for (Int i = 0; i < high; i++) ranges[i] = quantize_row(a + (top + i) * depth, depth, (uint8_t*)(bytes + i * down));
    for (Int j = 0; j < columns; j += COLUMNS)
      for (Int i = 0; i < high; i += ROWS)
        with_width(columns - j, [&](auto width) {
          multiply_bytes<width>(bytes + i * down, down, ranges + i, packed + j / COLUMNS * panel_size(depth),
                                bias ? bias + j : nullptr, Matrix{c, columns, 1}.from(top + i, j),
                                least(ROWS, high - i), parts(depth, 4), columns - j);
        });
  }
  return 0;
}
