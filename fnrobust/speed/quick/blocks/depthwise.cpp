// A depthwise convolution that keeps the size, with an odd filter of up to 7×7, in channels-last.
//
// One vector of channels of one image is copied into a plane with a border of zeros, so that the
// loops over it have no edges. The filters are laid out as side × side × channels.
#include "../kernels/vector.h"

constexpr int SPAN = 7;  // The sums in registers: of so many pixels, or of a row of the filter.

struct Planes {
  Int height, width, channels, side;

  Int pitch() const { return width + 2 * SPAN; }
  Int size() const { return (height + side - 1) * pitch() * LANES; }

  void fill(const float* image, Int first_channel, float* plane) const {
    for (Int y = -side / 2; y < height + side / 2; y++)
      for (Int x = -side / 2; x < pitch() - side / 2; x++, plane += LANES) {
        const bool inside = y >= 0 && y < height && x >= 0 && x < width;
        at(plane) = inside ? load(image + (y * width + x) * channels + first_channel, channels - first_channel) : Vec{};
      }
  }
};

extern "C" Int depthwise(const float* input, const float* filters, const float* bias, float* output, Int images,
                         Int height, Int width, Int channels, Int side, Int threads, float* scratch) {
  const Planes planes{height, width, channels, side};
  if (!scratch) return threads * planes.size();
#pragma omp parallel for num_threads(threads) collapse(2)
  for (Int n = 0; n < images; n++)
    for (Int c = 0; c < channels; c += LANES) {
      const Int start = n * height * width * channels, left = channels - c;
      float* plane = scratch + omp_get_thread_num() * planes.size();
      planes.fill(input + start, c, plane);
      Vec taps[SPAN * SPAN];
      for (Int t = 0; t < side * side; t++) taps[t] = load(filters + t * channels + c, left);
      const Vec shift = bias ? load(bias + c, left) : Vec{};
      for (Int y = 0; y < height; y++)
        for (Int x = 0; x < width; x += SPAN) {
          Vec sum[SPAN] = {};
          for (Int i = 0; i < side; i++)
            for (Int j = 0; j < side; j++) {
              const float* pixels = plane + ((y + i) * planes.pitch() + x + j) * LANES;
              UNROLLED for (int s = 0; s < SPAN; s++) sum[s] += taps[i * side + j] * at(pixels + s * LANES);
            }
          UNROLLED for (int s = 0; s < SPAN; s++)
            if (x + s < width) store(output + start + (y * width + x + s) * channels + c, left, sum[s] + shift);
        }
    }
  return 0;
}

extern "C" Int depthwise_filter_gradient(const float* input, const float* grad, float* dfilters, Int images,
                                         Int height, Int width, Int channels, Int side, Int threads, float* scratch) {
  const Planes planes{height, width, channels, side}, bare{height, width, channels, 1};
  if (!scratch) return threads * 2 * planes.size();
#pragma omp parallel for num_threads(threads)
  for (Int c = 0; c < channels; c += LANES) {
    float *plane = scratch + omp_get_thread_num() * 2 * planes.size(), *grads = plane + planes.size();
    Vec total[SPAN][SPAN] = {};
    for (Int n = 0; n < images; n++) {
      planes.fill(input + n * height * width * channels, c, plane);
      bare.fill(grad + n * height * width * channels, c, grads);
      for (Int y = 0; y < height; y++)
        for (Int i = 0; i < side; i++) {
          Vec sum[SPAN] = {};
          for (Int x = 0; x < width; x++) {
            const Vec g = at(grads + (y * planes.pitch() + x) * LANES);
            const float* pixels = plane + ((y + i) * planes.pitch() + x) * LANES;
            UNROLLED for (int j = 0; j < SPAN; j++) sum[j] += g * at(pixels + j * LANES);
          }
          UNROLLED for (int j = 0; j < SPAN; j++) total[i][j] += sum[j];
        }
    }
    for (Int t = 0; t < side * side; t++) store(dfilters + t * channels + c, channels - c, total[t / side][t % side]);
  }
  return 0;
}
