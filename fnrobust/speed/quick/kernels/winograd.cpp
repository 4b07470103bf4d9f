// 3×3 convolutions with a padding of one and a stride of one or two, and their two gradients.
//
// Images are N×H×W×C and weights are outputs×3×3×inputs: torch's channels-last layout. Each thread
// takes a block of tiles from the first transform to the last, so that it stays in cache. Every
// sum has a fixed order, so a result depends neither on the threads nor on the other images.
#include "transforms.h"

constexpr int COLS = 2 * LANES;             // A panel: the output channels of one matrix product,
constexpr int ROWS = LANES == 16 ? 12 : 6;  // which holds ROWS×COLS sums in registers
constexpr int DEPTH = 64;                   // over DEPTH input channels at a time.
constexpr int LINE = 16;                    // Floats in a cache line.

// These were tuned on Zen 3, and checked on Ice Lake.
constexpr Int SMALL_BLOCK = 24;     // Tiles that meet weights which were transformed beforehand,
constexpr Int KEPT = 1200000;       // as they are if they then take at most this many floats.
constexpr Int LARGE_BLOCK = 600000; // Otherwise a block has about this many floats of tiles.
constexpr Int SPAN = 96;            // Tiles in one sum of the weights' gradient.

struct Image {
  float* data;
  Int n, h, w, c;
};

// Hands out parts of the caller's scratch memory. With none, it only counts what is needed.
struct Arena {
  float* base;
  Int used = 0;
  float* take(Int count) {
    const Int start = used;
    used += parts(count, LINE) * LINE;
    return base ? base + start : nullptr;
  }
};

// How tiles cover the output.
struct Tiles {
  Int down, across, count;
  Tiles(const Image& y, int side)
      : down(parts(y.h, side)), across(parts(y.w, side)), count(y.n * down * across) {}

  // The pixels of one tile in an image, with `outside` for those past the edge.
  template <int SIDE>
  INLINE void locate(const Image& x, Int tile, int step, int start, const float* outside,
                     float* (&pixels)[SIDE][SIDE]) const {
    const Int row = tile / across, n = row / down;
    const Int top = (row - n * down) * step + start, left = (tile - row * across) * step + start;
    for (Int i = 0; i < SIDE; i++)
      for (Int j = 0; j < SIDE; j++) {
        const bool inside = uint64_t(top + i) < uint64_t(x.h) && uint64_t(left + j) < uint64_t(x.w);
        pixels[i][j] = inside ? x.data + ((n * x.h + top + i) * x.w + left + j) * x.c : (float*)outside;
      }
  }
};

// c (+)= a·b, where b has COLS columns, and a[r][k] lies at r·ROW + k·INNER.
template <int R, int ROW, int INNER>
INLINE void block_product(const float* a, const float* b, float* c, Int depth, bool add) {
  Vec sum[R][2];
  UNROLLED for (int r = 0; r < R; r++)
    UNROLLED for (int j = 0; j < 2; j++) sum[r][j] = add ? at(c + r * COLS + j * LANES) : Vec{};
#pragma GCC unroll 4
  for (Int k = 0; k < depth; k++) {
    const Vec left = at(b + k * COLS), right = at(b + k * COLS + LANES);
    // The next rows of `a`. With wide vectors they are used faster than they arrive unasked.
    if (LANES == 16 && INNER == 1) __builtin_prefetch(a + R * ROW + k * LINE);
    UNROLLED for (int r = 0; r < R; r++) {
      sum[r][0] += a[r * ROW + k * INNER] * left;
      sum[r][1] += a[r * ROW + k * INNER] * right;
    }
  }
  UNROLLED for (int r = 0; r < R; r++)
    UNROLLED for (int j = 0; j < 2; j++) at(c + r * COLS + j * LANES) = sum[r][j];
}

// The same for an even number of rows.
template <int ROW, int INNER>
__attribute__((noinline)) void product(const float* a, const float* b, float* c, Int rows, Int depth, bool add) {
  Int r = 0;
  for (; r + ROWS <= rows && r + ROWS + 2 != rows; r += ROWS)
    block_product<ROWS, ROW, INNER>(a + r * ROW, b, c + r * COLS, depth, add);
  if constexpr (ROWS > 8)
    for (; r + 8 <= rows; r += 8) block_product<8, ROW, INNER>(a + r * ROW, b, c + r * COLS, depth, add);
  for (; r + 4 <= rows; r += 4) block_product<4, ROW, INNER>(a + r * ROW, b, c + r * COLS, depth, add);
  if (r < rows) block_product<2, ROW, INNER>(a + r * ROW, b, c + r * COLS, depth, add);
}

// Transform the pixels of a tile. Channels go in groups of GROUP, each with a plane for each
// product, and `to` is the tile's place in the first plane.
template <const auto& M, bool FLIP, int P, int SIDE, int GROUP>
void spread(float* const (&pixels)[SIDE][SIDE], Int channels, float* to, Int plane) {
  for (Int c = 0; c < channels; c += LANES) {
    float* own = to + c / GROUP * P * P * plane + c % GROUP;
    auto put = [=](int i, int j, Vec v) { at(own + (i * P + j) * plane) = v; };
    if (c + LANES <= channels)
      transform<M, FLIP, P, SIDE>([&](int i, int j) { return at(pixels[i][j] + c); }, put);
    else
      transform<M, FLIP, P, SIDE>([&](int i, int j) { return load(pixels[i][j] + c, channels - c); }, put);
  }
}

// The weights as a convolution reads them. The gradient for the input swaps the two kinds of
// channel and reverses the taps.
struct Filters {
  const float* data;
  Int outputs, inputs;
  bool swapped;

  // taps[tap][k][o] for DEPTH inputs from `first`, and a panel of outputs from `panel`.
  void gather(Int panel, Int first, float (&taps)[9][DEPTH][COLS]) const {
    typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
    const Int width = least(COLS, outputs - panel), depth = least(DEPTH, inputs - first);
    if (swapped) {
      for (Int k = 0; k < depth; k++)
        for (int tap = 0; tap < 9; tap++)
          UNROLLED for (int o = 0; o < COLS; o += LANES)
            at(taps[8 - tap][k] + o) = load(data + ((first + k) * 9 + tap) * outputs + panel + o, width - o);
      return;
    }
    const Int row = 9 * inputs, whole = width == COLS ? depth / 4 * 4 : 0;
    for (int tap = 0; tap < 9; tap++) {
      const float* from = data + panel * row + tap * inputs + first;
      for (int o = 0; o < COLS; o += 4)
        for (Int k = 0; k < whole; k += 4) {
          const float* p = from + o * row + k;
          const Four a = *(Four*)p, b = *(Four*)(p + row), c = *(Four*)(p + 2 * row), d = *(Four*)(p + 3 * row);
          const Four e = SHUFFLE(a, b, 0, 4, 1, 5), f = SHUFFLE(c, d, 0, 4, 1, 5);
          const Four g = SHUFFLE(a, b, 2, 6, 3, 7), h = SHUFFLE(c, d, 2, 6, 3, 7);
          *(Four*)&taps[tap][k][o] = SHUFFLE(e, f, 0, 1, 4, 5);
          *(Four*)&taps[tap][k + 1][o] = SHUFFLE(e, f, 2, 3, 6, 7);
          *(Four*)&taps[tap][k + 2][o] = SHUFFLE(g, h, 0, 1, 4, 5);
          *(Four*)&taps[tap][k + 3][o] = SHUFFLE(g, h, 2, 3, 6, 7);
        }
      for (Int k = whole; k < depth; k++)
        for (Int o = 0; o < COLS; o++) taps[tap][k][o] = o < width ? from[o * row + k] : 0;
    }
  }

  // Ask for some of the cache lines that `gather` will read.
  INLINE void prefetch(Int panel, Int first, int begin, int end) const {
    constexpr int WIDE = parts(COLS, LINE), DEEP = DEPTH / LINE;
    for (int i = begin; i < least(end, swapped ? 9 * DEPTH * WIDE : 9 * COLS * DEEP); i++)
      __builtin_prefetch(swapped ? data + (first * 9 + i / WIDE) * outputs + panel + i % WIDE * LINE
                                 : data + (panel * 9 + i / DEEP) * inputs + first + i % DEEP * LINE, 0, 2);
  }

  template <class F>
  void pack(Int panel, Int first, float* to, Int plane) const {
    alignas(64) float taps[9][DEPTH][COLS];
    gather(panel, first, taps);
    for (Int e = 0; e < least(DEPTH, inputs - first) * COLS; e += LANES)
      transform<F::G, false, F::P, 3>([&](int i, int j) { return at(&taps[i * 3 + j][0][0] + e); },
                                      [=](int i, int j, Vec v) { at(to + (i * F::P + j) * plane + e) = v; });
  }
};

// What is done to an output before it is stored. Each part may be missing.
struct Finish {
  const float *bias, *residual;
  bool relu;
};

// Returns the sum of what the convolution gave, which is finite only if all of that is.
template <class F>
Vec collect(const float* sums, Int plane, float* const (&pixels)[F::OUT][F::OUT], const Image& y,
            Int panel, const Finish finish) {
  Vec total = {};
  for (Int c = panel; c < least(panel + COLS, y.c); c += LANES) {
    const Int count = y.c - c;
    const Vec bias = finish.bias ? load(finish.bias + c, count) : Vec{};
    transform<F::A, false, F::OUT, F::P>(
        [=](int i, int j) { return at(sums + (i * F::P + j) * plane + c - panel); },
        [&](int i, int j, Vec v) {
          if (!pixels[i][j]) return;
          total += v;
          v += bias;
          if (finish.residual) v += load(finish.residual + (pixels[i][j] - y.data) + c, count);
          store(pixels[i][j] + c, count, finish.relu ? gated(v, v) : v);
        });
  }
  return total;
}

template <class F>
Int convolve(const Image& x, const Filters& filters, const Image& y, Finish finish, Int threads, Arena arena) {
  constexpr int PP = F::P * F::P;
  using Pixels = float* [F::OUT][F::OUT];
  const Tiles tiles(y, F::OUT);
  const Int panels = parts(y.c, COLS), layers = parts(x.c, DEPTH);
  // Planes are a cache line longer than they need be, or they would compete for the same sets.
  const Int u_plane = least(DEPTH, x.c) * COLS + LINE, u_size = PP * u_plane;

  // Few weights are transformed once, and meet small blocks of tiles. Many would then have to come
  // from main memory at four times their size, so each large block transforms them as it goes.
  const bool kept = panels * layers * u_size <= KEPT && tiles.count > 2 * SMALL_BLOCK * threads;
  const Int fitting = LARGE_BLOCK / (PP * layers * DEPTH);
  const Int most = kept ? SMALL_BLOCK : fitting < 36 ? 36 : least(fitting, 96);
  Int blocks = parts(tiles.count, most);
  if (blocks > threads) blocks = parts(blocks, threads) * threads;
  const Int block = kept ? most : parts(parts(tiles.count, blocks), 2) * 2;
  blocks = parts(tiles.count, block);
  // With too few blocks to go round, threads share a block's panels.
  Int shares = 1;
  while (shares < panels && blocks * shares % threads && blocks * shares < 8 * threads) shares++;

  const Int v_plane = block * DEPTH + LINE, m_plane = block * COLS + LINE;
  float* zeros = arena.take(x.c);
  float* all_u = arena.take((kept ? panels * layers : threads) * u_size);
  float* all_v = arena.take(threads * layers * PP * v_plane);
  float* all_m = arena.take(threads * PP * m_plane);
  Pixels* all_places = (Pixels*)arena.take(threads * block * sizeof(Pixels) / sizeof(float));
  if (!arena.base) return arena.used;
  for (Int c = 0; c < x.c; c++) zeros[c] = 0;
  ask_for_huge_pages(y.data, y.n * y.h * y.w * y.c);
  ask_for_huge_pages(arena.base, arena.used);

  Int spoiled = 0;
#pragma omp parallel num_threads(threads) reduction(| : spoiled)
  {
    const Int thread = omp_get_thread_num();
    float *v = all_v + thread * layers * PP * v_plane, *m = all_m + thread * PP * m_plane;
    Pixels* places = all_places + thread * block;
    Vec zero_if_finite = {};
    if (kept) {
#pragma omp for schedule(static)
      for (Int i = 0; i < panels * layers; i++)
        filters.pack<F>(i / layers * COLS, i % layers * DEPTH, all_u + i * u_size, u_plane);
    }
#pragma omp for schedule(dynamic)
    for (Int task = 0; task < blocks * shares; task++) {
      const Int start = task / shares * block, count = least(block, tiles.count - start);
      const Int rows = count + count % 2, share = task % shares;
      for (Int t = 0; t < rows; t++) {
        float* pixels[F::IN][F::IN];
        const Int tile = start + least(t, count - 1);
        tiles.locate(x, tile, F::STEP, F::START, zeros, pixels);
        spread<F::B, false, F::P, F::IN, DEPTH>(pixels, x.c, v + t * DEPTH, v_plane);
        tiles.locate(y, tile, F::OUT, 0, nullptr, places[t]);
      }
      for (Int panel = panels * share / shares; panel < panels * (share + 1) / shares; panel++) {
        for (Int layer = 0; layer < layers; layer++) {
          const Int next = panel * layers + layer + 1;
          float* u = all_u + (kept ? next - 1 : thread) * u_size;
          if (!kept) filters.pack<F>(panel * COLS, layer * DEPTH, u, u_plane);
          for (int p = 0; p < PP; p++) {
            constexpr int EACH = parts(9 * DEPTH * parts(COLS, LINE), PP);
            if (!kept) filters.prefetch(next / layers * COLS, next % layers * DEPTH, p * EACH, (p + 1) * EACH);
            if (layer == layers - 1)
              for (Int i = count * F::OUT * F::OUT * p / PP; i < count * F::OUT * F::OUT * (p + 1) / PP; i++)
                if (float* pixel = (&places[0][0][0])[i]) {
                  __builtin_prefetch(pixel + panel * COLS, 1, 2);
                  if (finish.residual) __builtin_prefetch(finish.residual + (pixel - y.data) + panel * COLS, 0, 2);
                }
            product<DEPTH, 1>(v + (layer * PP + p) * v_plane, u + p * u_plane, m + p * m_plane, rows,
                              least(DEPTH, x.c - layer * DEPTH), layer > 0);
          }
        }
        for (Int t = 0; t < count; t++) {
          const Vec total = collect<F>(m + t * COLS, m_plane, places[t], y, panel * COLS, finish);
          zero_if_finite += total * 0;
        }
      }
    }
    spoiled = has_nan(zero_if_finite);
  }
  return spoiled;
}

// dw = Gᵀ·(Σ over tiles of (Aᵀ·dy) ⊙ (B·x)), a span of tiles at a time.
template <class F>
Int correlate(const Image& x, const Image& dy, float* dw, Int threads, Arena arena) {
  constexpr int PP = F::P * F::P, GROUP = 48;  // Output channels of one task.
  const Tiles tiles(dy, F::OUT);
  const Int panels = parts(x.c, COLS), groups = parts(dy.c, GROUP), span = least(tiles.count, SPAN);
  const Int v_plane = span * COLS + LINE, d_plane = span * GROUP + LINE, m_plane = GROUP * COLS + LINE;
  const Int channels = x.c + dy.c;
  float* zeros = arena.take(channels);
  float *v = arena.take(panels * PP * v_plane), *d = arena.take(groups * PP * d_plane);
  float* all_m = arena.take(threads * PP * m_plane);
  if (!arena.base) return arena.used;
  for (Int c = 0; c < channels; c++) zeros[c] = 0;
  ask_for_huge_pages(arena.base, arena.used);

  Int spoiled = 0;
#pragma omp parallel num_threads(threads) reduction(| : spoiled)
  for (Int start = 0; start < tiles.count; start += span) {
    const Int count = least(span, tiles.count - start);
    float* m = all_m + omp_get_thread_num() * PP * m_plane;
    Vec zero_if_finite = {};
#pragma omp for schedule(static)
    for (Int t = 0; t < count; t++) {
      float *inputs[F::IN][F::IN], *outputs[F::OUT][F::OUT];
      tiles.locate(x, start + t, F::STEP, F::START, zeros, inputs);
      spread<F::B, false, F::P, F::IN, COLS>(inputs, x.c, v + t * COLS, v_plane);
      // Stray values in the unused half of a panel might be denormal, and so slow.
      for (int p = 0; p < PP && parts(x.c, LANES) % 2; p++)
        at(v + ((panels - 1) * PP + p) * v_plane + t * COLS + LANES) = Vec{};
      tiles.locate(dy, start + t, F::OUT, 0, zeros, outputs);
      spread<F::A, true, F::P, F::OUT, GROUP>(outputs, dy.c, d + t * GROUP, d_plane);
    }
#pragma omp for schedule(static)
    for (Int task = 0; task < groups * panels; task++) {
      const Int panel = task / groups, group = task % groups, rows = least(GROUP, dy.c - group * GROUP);
      for (int p = 0; p < PP; p++)
        product<1, GROUP>(d + (group * PP + p) * d_plane, v + (panel * PP + p) * v_plane, m + p * m_plane,
                          rows + rows % 2, count, false);
      for (Int r = 0; r < rows; r++)
        for (Int c = panel * COLS; c < least((panel + 1) * COLS, x.c); c += LANES)
          transform<F::G, true, 3, F::P>(
              [=](int i, int j) { return at(m + (i * F::P + j) * m_plane + r * COLS + c % COLS); },
              [&](int i, int j, Vec sum) {
                float* to = dw + ((group * GROUP + r) * 9 + i * 3 + j) * x.c + c;
                store(to, x.c - c, start ? sum + load(to, x.c - c) : sum);
                zero_if_finite += sum * 0;
              });
    }
    spoiled |= has_nan(zero_if_finite);
  }
  return spoiled;
}

// With no scratch, each only returns the floats of scratch memory that it needs. Otherwise it
// returns 1 if a result is not finite, because a tile spreads that further than a convolution does.
// The sizes are those of the forward convolution's input, and its output channels.
#define SIZES Int n, Int h, Int w, Int inputs, Int outputs, Int stride, Int threads, float* scratch
#define INPUT(data) Image{data, n, h, w, inputs}
#define OUTPUT(data) Image{data, n, parts(h, stride), parts(w, stride), outputs}

extern "C" Int forward(float* x, float* weight, float* bias, float* residual, Int relu, float* y, SIZES) {
  return (stride == 1 ? convolve<Same> : convolve<Down>)(
      INPUT(x), {weight, outputs, inputs, false}, OUTPUT(y), {bias, residual, relu != 0}, threads, {scratch});
}

extern "C" Int input_gradient(float* dy, float* weight, float* dx, SIZES) {
  return (stride == 1 ? convolve<Same> : convolve<Up>)(
      OUTPUT(dy), {weight, inputs, outputs, true}, INPUT(dx), {}, threads, {scratch});
}

extern "C" Int weight_gradient(float* x, float* dy, float* dw, SIZES) {
  return (stride == 1 ? correlate<Same> : correlate<Down>)(INPUT(x), OUTPUT(dy), dw, threads, {scratch});
}
