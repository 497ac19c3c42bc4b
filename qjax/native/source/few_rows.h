// A few rows of floats times weights that stay as codes, as in decoding. kernels/few_rows.py gives the order
// of the sums, in which every product and every sum is rounded on its own.
#pragma once

#include "layer.h"

namespace qjax {

// The fields of `FewRows` in layers.py, in its order.
struct FewRows {
  int32_t rows, depth, outputs, block, blocks_per_scale, scales_per_row, zeros_per_row, in_nibbles,
      is_unsigned;
};

// The codes are [depth, outputs]. As nibbles, the second half of the rows lies in the high bits of the first.
struct FewRowsOperands {
  const float* x;
  const uint8_t* codes;
  const float* scales;
  const uint8_t* zero_points;
};

constexpr int kStripVectors = 4, kStrip = kStripVectors * kLanes;
constexpr std::chrono::microseconds kUntilNextLayer{50};
constexpr int64_t kColumnsPerTask = 2048, kWeightsPerWorker = 1 << 17;

// The scaled sums of kStrip columns over one block of rows, or over both that share its bytes.
template <int kHalves>
void strip(const FewRows p, const FewRowsOperands in, int64_t block, int64_t column, const float* x,
           int64_t lead, float* partial) {
  const int64_t half = uint32_t(p.depth) / uint32_t(p.block) / 2, stride = p.outputs;
  int64_t groups[kHalves];
  for (int h = 0; h < kHalves; ++h) groups[h] = uint32_t(block + h * half) / uint32_t(p.blocks_per_scale);
  auto place = [&](int64_t per_row, int h, int v) {
    return per_row > 1 ? groups[h] * per_row + column + v * kLanes : 0;
  };
  // In the low bits of the float 2^23, an unsigned code counts in ones. So does a high nibble in 2^19.
  const int32_t bits = 0x4b000000 | (p.is_unsigned ? 0 : kHalves == 2 ? 0x88 : 0x80);
  auto lifted = [&](Ints byte, int h) {
    return (Floats)((byte ^ bits) & (kHalves == 1 ? -1 : h ? 0x490000f0 : 0x4b00000f));
  };
  Floats sums[kHalves][kStripVectors] = {}, zeros[kHalves][kStripVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kHalves * kStripVectors; ++i) {
    const int h = i / kStripVectors, v = i % kStripVectors;
    const int64_t later = place(p.scales_per_row, h, v) + lead * p.scales_per_row;
    __builtin_prefetch(in.scales + later);
    if (!v) __builtin_prefetch(in.zero_points + later);
    const uint8_t* zero = in.zero_points + place(p.zeros_per_row, h, v);
    const Ints byte = p.zeros_per_row > 1 ? widen(zero) : splat(*zero);
    zeros[h][v] = lifted(h ? byte << 4 : byte, h);
  }
  const uint8_t* codes = in.codes + block * p.block * stride + column;
  // The processor sees no stream in a strip's rows, so the block that comes `lead` later is fetched in order.
  const uint8_t* ahead = in.codes + ((block + lead) * stride + column) * p.block;
  for (int64_t k = block * p.block, end = k + p.block; k < end; ++k, codes += stride, ahead += kStrip) {
    __builtin_prefetch(ahead);
#pragma GCC unroll 4
    for (int v = 0; v < kStripVectors; ++v) {
      const Ints byte = widen(codes + v * kLanes);
#pragma GCC unroll 2
      for (int h = 0; h < kHalves; ++h)
        sums[h][v] += x[k + h * (p.depth / 2)] * (lifted(byte, h) - zeros[h][v]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kHalves * kStripVectors; ++i) {
    const int h = i / kStripVectors, v = i % kStripVectors;
    const float* scale = in.scales + place(p.scales_per_row, h, v);
    const Floats unit = p.scales_per_row > 1 ? load<Floats>(scale) : *scale - Floats{};
    store(partial + (block + h * half) * stride + column + v * kLanes, sums[h][v] * unit);
  }
}

inline void few_rows(const FewRows& p, const FewRowsOperands& in, float* y, const Pool& pool) {
  const int64_t width = p.outputs, terms = p.depth / p.block, stored = terms >> p.in_nibbles;
  const int64_t ranges = std::max<int64_t>(width / kColumnsPerTask, 1);
  const int64_t workers = pool.workers(width * p.depth * p.rows, kWeightsPerWorker);
  auto end_of = [&](int64_t range) { return range + 1 == ranges ? width : (range + 1) * kColumnsPerTask; };
  float* partial = scratch<float, kSums>(p.rows * terms * width);

  share(
      pool, workers, stored * ranges,
      [&](Tasks& tasks) {
        for (int64_t task; tasks.next(task);) {
          const int64_t block = task / ranges, end = end_of(task % ranges);
          for (int64_t next = task % ranges * kColumnsPerTask; next < end; next += kStrip) {
            const int64_t column = std::min(next, end - kStrip);
            for (int64_t row = 0; row < p.rows; ++row)
              (p.in_nibbles ? strip<2> : strip<1>)(p, in, block, column, in.x + row * p.depth, workers,
                                                   partial + row * terms * width);
          }
        }
      },
      kUntilNextLayer);
  share(pool, workers, ranges, [&](Tasks& tasks) {
    for (int64_t range; tasks.next(range);) {
      const int64_t first = range * kColumnsPerTask, count = end_of(range) - first;
      for (int64_t row = 0; row < p.rows; ++row) {
        float* __restrict total = y + row * width + first;
        std::fill_n(total, count, 0.0f);
        for (int64_t term = 0; term < terms; ++term) {
          const float* __restrict part = partial + (row * terms + term) * width + first;
          for (int64_t i = 0; i < count; ++i) total[i] += part[i];
        }
      }
    }
  });
}

}  // namespace qjax
