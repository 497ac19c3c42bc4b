// What convolutions share: their sizes, and their input, padded a few rows at a time.
#pragma once

#include <vector>

#include "threads.h"
#include "vector.h"

namespace qjax {

// The fields of `Layer` in layers.py, in its order. A dense layer is a convolution of 1×1 images.
struct Layer {
  int32_t batch, height, width, inputs, kernel_height, kernel_width, outputs, groups;
  int32_t stride_y, stride_x, gap_y, gap_x, top, left, out_height, out_width;
  int32_t is_unsigned, weight_is_unsigned, rule, multipliers, out_bytes, keeps_sums;

  int64_t rows_for(int64_t out_rows) const {
    return (out_rows - 1) * stride_y + (kernel_height - 1) * gap_y + 1;
  }
  int64_t padded_width() const { return (out_width - 1) * stride_x + (kernel_width - 1) * gap_x + 1; }
  int64_t pixels() const { return int64_t{batch} * out_height * out_width; }
};

// x is [batch, height, width, inputs] and w [kernel_height, kernel_width, inputs / groups, outputs].
struct Operands {
  const uint8_t* x;
  const int8_t* w;
  const int32_t* offset;  // of each channel; for a matmul, the zero point of w
  const int32_t* codes;   // the zero points of the input and the output, and the output's limits
  const void* multiplier;
  const int8_t* shift;
};

enum Use { kPadded, kPacked, kSums };

// Memory that a thread keeps for one use, since fresh pages cost more than a small layer. It is aligned, and
// has room for a vector that starts at its last entry.
template <typename T, Use use>
T* scratch(int64_t size) {
  thread_local std::vector<Ints> vectors;
  vectors.resize(std::max<int64_t>(vectors.size(), blocks(size * sizeof(T), sizeof(Ints)) + 1));
  return reinterpret_cast<T*>(vectors.data());
}

// A part of the output: the same rows of some images. It is contiguous, since several images come whole.
struct Part {
  int64_t image, images, row, rows;

  int64_t first_pixel(const Layer& l) const { return (image * l.out_height + row) * l.out_width; }
};

// Cuts the output into at least `least` parts, if it can, whose padded inputs have about `budget` values.
// Images of one pixel are taken in multiples of `tile`.
struct Parts {
  Parts(const Layer& l, int64_t budget, int64_t least, int64_t tile = 1) : l(l) {
    int64_t row = l.padded_width() * l.inputs;
    int64_t wanted = std::max(least, blocks(l.batch * l.rows_for(l.out_height) * row, budget));
    images = std::max<int64_t>(l.batch / wanted, 1);
    if (l.pixels() == l.batch) images = std::min<int64_t>(blocks(images, tile) * tile, l.batch);
    rows = blocks(l.out_height, blocks(wanted, l.batch));
    count = blocks(l.batch, images) * blocks(l.out_height, rows);
    image_size = l.rows_for(rows) * row;
  }

  Part operator[](int64_t index) const {
    int64_t bands = blocks(l.out_height, rows), image = index / bands * images, row = index % bands * rows;
    return {image, std::min(images, l.batch - image), row, std::min(rows, l.out_height - row)};
  }

  const Layer& l;
  int64_t images, rows, count, image_size;
};

// Writes the padded rows that a part reads of one image, as signed bytes plus kShift.
template <typename T>
void pad(const Layer& l, const Operands& in, const Part& part, int64_t image, T* __restrict to) {
  const uint8_t flip = l.is_unsigned == !kShift ? 128 : 0;
  const T fill = int8_t(in.codes[0] ^ flip);
  const int64_t size = l.padded_width() * l.inputs, before = std::min(int64_t{l.left} * l.inputs, size);
  const int64_t length = std::min(int64_t{l.width} * l.inputs, size - before);
  for (int64_t row = 0, rows = l.rows_for(part.rows); row < rows; ++row, to += size) {
    int64_t y = part.row * l.stride_y + row - l.top;
    if (y < 0 || y >= l.height) {
      std::fill_n(to, size, fill);
      continue;
    }
    const uint8_t* __restrict from = in.x + ((part.image + image) * l.height + y) * l.width * l.inputs;
    std::fill_n(to, before, fill);
    for (int64_t i = 0; i < length; ++i) to[before + i] = int8_t(from[i] ^ flip);
    std::fill_n(to + before + length, size - before - length, fill);
  }
}

// A value for each channel, repeated so that a vector may start at any channel and run on into the next
// pixel.
template <typename T, typename Of>
std::vector<T> by_channel(int64_t channels, Of value) {
  std::vector<T> values(channels + kLanes);
  for (int64_t c = 0; c < channels + kLanes; ++c) values[c] = c < channels ? value(c) : values[c - channels];
  return values;
}

}  // namespace qjax
