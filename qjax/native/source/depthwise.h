// Depthwise convolutions with one output for each channel.
//
// Each padded row is rewritten once, so that a lane holds kDepth neighbouring taps of one output. A row of
// the output is then a flat run of values, whatever the stride and however few the channels.
#pragma once

#include "rescale.h"

namespace qjax {

constexpr int64_t kDepthwisePartValues = 1 << 14, kOutputsPerWorker = 1 << 15;

// `count` values of up to kDepth taps that lie `gap` apart. It may write a vector beyond them.
inline void gather_taps(const int8_t* x, int64_t taps, int64_t gap, int64_t count, int32_t* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Ints elements = as_element(x + i, 0);
#pragma GCC unroll 4
    for (int j = 1; j < kDepth; ++j)
      if (j < taps) elements |= as_element(x + i + j * gap, j);
    store(to + i, elements);
  }
}

inline void depthwise(const Layer& l, const Operands& in, const Rescale& rescale, const Pool& pool) {
  const int64_t channels = l.outputs, length = l.out_width * channels, period = channels + kLanes;
  const int64_t pieces = blocks(l.kernel_width, kDepth), stride = blocks(length + kLanes, kLanes) * kLanes;

  // For each piece of each row of the window: where it lies among the gathered rows, and its weights.
  std::vector<int64_t> places;
  std::vector<int32_t> weights(l.kernel_height * pieces * period);
  std::vector<int32_t> starts =
      by_channel<int32_t>(channels + kLanes, [&](int64_t c) { return in.offset[c % channels]; });
  for (int64_t y = 0; y < l.kernel_height; ++y) {
    for (int64_t x = 0; x < l.kernel_width; ++x) {
      if (x % kDepth == 0) places.push_back((y * l.gap_y * pieces + x / kDepth) * stride);
      const int8_t* w = in.w + (y * l.kernel_width + x) * channels;
      Element* to = reinterpret_cast<Element*>(&weights[(places.size() - 1) * period]) + x % kDepth;
      for (int64_t i = 0, c = 0; i < period; ++i, c = c + 1 == channels ? 0 : c + 1) {
        store(to + i * kDepth, Element{w[c]});
        starts[i] -= kShift * w[c];
      }
    }
  }

  const int64_t workers = pool.workers(l.pixels() * channels, kOutputsPerWorker);
  const Parts parts(l, kDepthwisePartValues, 4 * workers);
  share(pool, workers, parts.count, [&](Tasks& tasks) {
    Scratch<int8_t> padded(parts.image_size);
    Scratch<int32_t> gathered(l.rows_for(parts.rows) * pieces * stride), sums(stride);
    const int64_t gap = l.gap_x * channels, step = kLanes % channels, terms = places.size();
    const int64_t run = l.stride_x == 1 ? length : channels;
    for (int64_t task; tasks.next(task);) {
      const Part part = parts[task];
      for (int64_t image = 0; image < part.images; ++image) {
        pad(l, in, part, image, padded.data());
        for (int64_t y = 0, ready = 0; y < part.rows; ++y) {
          for (; ready < l.rows_for(y + 1); ++ready) {
            for (int64_t piece = 0; piece < pieces; ++piece) {
              const int8_t* x = padded.data() + ready * l.padded_width() * channels + piece * kDepth * gap;
              int32_t* to = gathered.data() + (ready * pieces + piece) * stride;
              for (int64_t i = 0; i < length; i += run)
                gather_taps(x + i * l.stride_x, l.kernel_width - piece * kDepth, gap, run, to + i);
            }
          }
          const int32_t *x = gathered.data() + y * l.stride_y * pieces * stride, *w = weights.data();
          const int32_t* start = starts.data();
          const int64_t* place = places.data();
          int32_t* to = sums.data();
          for (int64_t i = 0, c = 0; i < length; i += kLanes) {
            Ints total = load<Ints>(start + c);
            for (int64_t t = 0; t < terms; ++t)
              total = dot(total, load<Ints>(x + place[t] + i), load<Ints>(w + t * period + c));
            store(to + i, total);
            c += step - (c + step >= channels ? channels : 0);
          }
          const int64_t at = part.first_pixel(l) * channels + (image * part.rows + y) * length;
          rescale({to, l.out_width, channels, at, 0});
        }
      }
    }
  });
}

}  // namespace qjax
