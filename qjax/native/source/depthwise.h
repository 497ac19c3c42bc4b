// Depthwise convolutions with one output for each channel.
//
// A lane holds kDepth neighbouring taps of one output. The kernel goes down each column of vectors, so that
// weights stay in registers, as do the rows of a window that the next one shares.
#pragma once

#include "rescale.h"

namespace qjax {

constexpr int64_t kDepthwisePartBytes = 1 << 16, kOutputsPerWorker = 1 << 15;

// The distances in the padded input between the taps of a row, the rows of a window, and windows.
struct Spacing {
  int64_t tap, row, window;
};

// Adds the products of kRows rows of taps to a column of sums.
template <int kRows, int kTaps>
void add_taps(const int8_t* x, Spacing spacing, const int32_t* weights, int64_t pitch, Ints* sums,
              int64_t count) {
  auto gathered = [&](const int8_t* first) {
    Ints elements = as_element(first, 0);
#pragma GCC unroll 4
    for (int j = 1; j < kTaps; ++j) elements |= as_element(first + j * spacing.tap, j);
    return elements;
  };
  Ints w[kRows], window[kRows];
#pragma GCC unroll 4
  for (int y = 0; y < kRows; ++y) w[y] = load<Ints>(weights + y * pitch);
  for (int64_t i = 0; i < count; ++i, x += spacing.window) {
    Ints sum = sums[i];
#pragma GCC unroll 4
    for (int y = 0; y < kRows; ++y) {
      const bool is_shared = i && y + 1 < kRows && spacing.window == spacing.row;
      window[y] = is_shared ? window[std::min(y + 1, kRows - 1)] : gathered(x + y * spacing.row);
      sum = dot(sum, window[y], w[y]);
    }
    sums[i] = sum;
  }
}

template <int kRows>
auto tap_adder(int64_t taps) {
  constexpr decltype(&add_taps<1, 1>) adders[] = {
      add_taps<kRows, 1>, add_taps<kRows, 2>, add_taps<kRows, std::min(3, kDepth)>, add_taps<kRows, kDepth>};
  return adders[std::min<int64_t>(taps, kDepth) - 1];
}

inline void depthwise(const Layer& l, const Operands& in, const Rescale& rescale, const Pool& pool) {
  const int64_t channels = l.outputs, length = l.out_width * channels, row = l.padded_width() * channels;
  const int64_t pieces = blocks(l.kernel_width, kDepth), period = channels + kLanes;

  // [kernel_height, pieces, period], and what the sums start from.
  std::vector<int32_t> weights(l.kernel_height * pieces * period);
  std::vector<int32_t> starts = by_channel<int32_t>(channels, [&](int64_t c) { return in.offset[c]; });
  for (int64_t y = 0; y < l.kernel_height; ++y) {
    for (int64_t x = 0; x < l.kernel_width; ++x) {
      const int8_t* w = in.w + (y * l.kernel_width + x) * channels;
      const std::vector<int8_t> tap = by_channel<int8_t>(channels, [=](int64_t c) { return w[c]; });
      int32_t* to = &weights[(y * pieces + x / kDepth) * period];
      for (int64_t c = 0; c < period; ++c) {
        to[c] |= uint32_t(std::make_unsigned_t<Element>(tap[c])) << (32 / kDepth * (x % kDepth));
        starts[c] -= kShift * tap[c];
      }
    }
  }

  const int64_t workers = pool.workers(l.pixels() * channels, kOutputsPerWorker);
  const Parts parts(l, kDepthwisePartBytes, 4 * workers);
  // With a stride of 1 a whole row is contiguous, and a vector may hold several pixels.
  const int64_t run = l.stride_x == 1 ? length : channels;
  const Spacing spacing{l.gap_x * channels, l.gap_y * row, l.stride_y * row};
  share(pool, workers, parts.count, [&](Tasks& tasks) {
    int8_t* padded = scratch<int8_t, kPadded>(parts.images * parts.image_size);
    Ints* sums = scratch<Ints, kSums>(parts.images * parts.rows);
    for (int64_t task; tasks.next(task);) {
      const Part part = parts[task];
      for (int64_t i = 0; i < part.images; ++i) pad(l, in, part, i, padded + i * parts.image_size);
      for (int64_t first = 0; first < length; first += run) {
        for (int64_t i = 0; i < run; i += kLanes) {
          const int64_t c = i % channels, rows = part.images * part.rows;
          std::fill_n(sums, rows, load<Ints>(&starts[c]));
          for (int64_t y = 0, height; y < l.kernel_height; y += height) {
            height = l.kernel_height - y >= 3 ? 3 : 1;
            for (int64_t piece = 0; piece < pieces; ++piece) {
              const auto add = (height == 3 ? tap_adder<3> : tap_adder<1>)(l.kernel_width - piece * kDepth);
              const int8_t* x =
                  padded + y * spacing.row + piece * kDepth * spacing.tap + first * l.stride_x + i;
              for (int64_t image = 0; image < part.images; ++image, x += parts.image_size)
                add(x, spacing, &weights[(y * pieces + piece) * period + c], pieces * period,
                    sums + image * part.rows, part.rows);
            }
          }
          const int64_t at = part.first_pixel(l) * channels + first + i;
          rescale({reinterpret_cast<int32_t*>(sums), rows, std::min<int64_t>(kLanes, run - i), kLanes, at,
                   length, c});
        }
      }
    }
  });
}

}  // namespace qjax
