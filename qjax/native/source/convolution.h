// Dense layers and convolutions, directly on the padded input: no patches are made.
//
// Weights come as the model stores them. Each worker rearranges a panel of their columns into its own cache
// before it uses it, which costs little more than reading them.
#pragma once

#include "rescale.h"

namespace qjax {

constexpr int kPanelWidth = kPanelVectors * kLanes;
constexpr int kWholeTiles = 24;  // pixels, for any panel. Smaller tiles run at half the speed.
constexpr int kBlockVectors = kWholeTiles * 12;  // of sums
constexpr int64_t kPartBytes = 1 << 15, kWholeInputBytes = 1 << 20, kPanelBytes = 1 << 19;
constexpr int64_t kProductsPerWorker = 1 << 21;

// The sums of kPixels pixels for kVectors vectors of channels, held in registers. Rows of `sums` may overlap.
template <int kPixels, int kVectors>
[[gnu::always_inline]] inline void tile(const Element* x, const int64_t* pixels,
                                        const std::vector<int64_t>& steps, const Ints* w, int32_t* sums,
                                        int64_t width) {
  Ints totals[kPixels][kVectors];
  const Element* windows[kPixels];
#pragma GCC unroll 8
  for (int p = 0; p < kPixels; ++p) {
    windows[p] = x + pixels[p];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) totals[p][v] = w[v];
  }
  for (int64_t step : steps) {
    w += kVectors;
#pragma GCC unroll 8
    for (int p = 0; p < kPixels; ++p) {
      Ints elements = splat(load<int32_t>(windows[p] + step));
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) totals[p][v] = dot(totals[p][v], elements, w[v]);
    }
  }
#pragma GCC unroll 8
  for (int p = 0; p < kPixels; ++p) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(sums + p * width + v * kLanes, totals[p][v]);
  }
}

// As many tiles of kPixels as fit, and a smaller one for the rest.
template <int kVectors, int kPixels = (kVectors * 8 + 4 < kRegisters ? 8 : 6)>
void tiles(const Element* x, const int64_t* pixels, int64_t count, const std::vector<int64_t>& steps,
           const Ints* panel, int32_t* sums, int64_t width) {
  for (; count >= kPixels; count -= kPixels, pixels += kPixels, sums += kPixels * width)
    tile<kPixels, kVectors>(x, pixels, steps, panel, sums, width);
  if constexpr (kPixels > 1)
    if (count) tiles<kVectors, std::min(kPixels - 1, 4)>(x, pixels, count, steps, panel, sums, width);
}

class Convolution {
 public:
  Convolution(const Layer& l, const Operands& in) : l_(l), in_(in) {
    const int64_t depth = l.inputs / l.groups;
    // The part of a window that is contiguous in the input: one of its rows, or else one tap.
    const int64_t taps = l.groups == 1 && l.gap_x == 1 ? l.kernel_width : 1;
    run_ = taps * depth;
    runs_ = l.kernel_height * l.kernel_width / taps;
    in_place_ = kDepth == 4 && l.is_unsigned == !!kShift && run_ % kDepth == 0 && !l.top && !l.left &&
                l.rows_for(l.out_height) <= l.height && l.padded_width() <= l.width;
    row_ = (in_place_ ? l.width : l.padded_width()) * l.inputs;
    for (int64_t y = 0; y < l.kernel_height; ++y)
      for (int64_t x = 0; x < l.kernel_width; x += taps)
        for (int64_t k = 0; k < run_; k += kDepth)
          steps_.push_back(y * l.gap_y * row_ + x * l.gap_x * l.inputs + k);
    for (int64_t group = 0, size = l.outputs / l.groups; group < l.groups; ++group)
      for (int64_t c = 0; c < size; c += kPanelWidth)
        panels_.push_back({group * size + c, std::min<int64_t>(kPanelWidth, size - c), group * depth});
  }

  void run(const std::function<void(const Block&)>& rescale, const Pool& pool) const {
    const int64_t panels = panels_.size(), panel_size = (steps_.size() + 1) * kPanelVectors;
    const int64_t work = (l_.pixels() + 32) * l_.outputs * (run_ * runs_ + 64);
    const int64_t workers = pool.workers(work, kProductsPerWorker);
    // A small input is padded once by each worker, which then takes whole panels. Otherwise each worker keeps
    // as many panels as its cache holds, and takes parts of the input.
    const bool by_panels = Parts(l_, kWholeInputBytes / sizeof(Element), 1).count == 1 &&
                           (panels >= 4 * workers || panels % workers == 0);
    const Parts parts(l_, (by_panels ? kWholeInputBytes : kPartBytes) / sizeof(Element),
                      by_panels ? 1 : 4 * workers, kWholeTiles);
    const int64_t held =
        by_panels ? 1 : std::clamp<int64_t>(kPanelBytes / sizeof(Ints) / panel_size, 1, panels);
    const std::vector<int64_t> pixels = window_starts(parts);

    share(pool, workers, blocks(panels, held) * parts.count, [&](Tasks& tasks) {
      Element* padded = scratch<Element, kPadded>(in_place_ ? 0 : parts.images * parts.image_size);
      Ints* packed = scratch<Ints, kPacked>(held * panel_size);
      alignas(Ints) int32_t sums[(kBlockVectors + 1) * kLanes];
      for (int64_t task, last = -1; tasks.next(task); last = task) {
        const Part part = parts[task % parts.count];
        const Element* x = padded;
        if (in_place_) {
          x = reinterpret_cast<const Element*>(in_.x) +
              (part.image * l_.height + part.row * l_.stride_y) * row_;
        } else if (last < 0 || last % parts.count != task % parts.count) {
          for (int64_t i = 0; i < part.images; ++i) pad(l_, in_, part, i, padded + i * parts.image_size);
        }
        for (int64_t first = task / parts.count * held, p = first; p < std::min(first + held, panels); ++p) {
          const Panel& panel = panels_[p];
          Ints* w = packed + (p - first) * panel_size;
          if (last < 0 || last / parts.count != task / parts.count) pack(panel, w);
          const int64_t all = part.images * part.rows * l_.out_width;
          for (int64_t done = 0, most = kBlockVectors / blocks(panel.width, kLanes); done < all;
               done += most) {
            const int64_t count = std::min(most, all - done);
            kernel(panel)(x + panel.input, pixels.data() + done, count, steps_, w, sums, panel.width);
            const int64_t at = (part.first_pixel(l_) + done) * l_.outputs + panel.channel;
            rescale({sums, count, panel.width, panel.width, at, l_.outputs, panel.channel});
          }
        }
      }
    });
  }

 private:
  struct Panel {
    int64_t channel, width, input;  // its first output channel, their number, and its group's first input
  };

  static decltype(&tiles<1>) kernel(const Panel& panel) {
    constexpr decltype(&tiles<1>) kernels[] = {tiles<1>, tiles<2>, tiles<std::min(3, kPanelVectors)>,
                                               tiles<kPanelVectors>};
    return kernels[blocks(panel.width, kLanes) - 1];
  }

  // Where the window of each pixel of a part begins.
  std::vector<int64_t> window_starts(const Parts& parts) const {
    const int64_t width = l_.out_width, size = in_place_ ? l_.height * row_ : parts.image_size;
    const int64_t down = l_.stride_y * row_, across = l_.stride_x * l_.inputs;
    std::vector<int64_t> starts(parts.images * parts.rows * width);
    for (int64_t image = 0, *to = starts.data(); image < parts.images; ++image)
      for (int64_t y = 0; y < parts.rows; ++y)
        for (int64_t x = 0, start = image * size + y * down; x < width; ++x, start += across) *to++ = start;
    return starts;
  }

  // What the sums start from, and then the weights of each step. A run's last step is filled up with zeros.
  void pack(const Panel& panel, Ints* to) const {
    const int64_t vectors = blocks(panel.width, kLanes), stride = l_.outputs;
    const int8_t *row = in_.w + panel.channel, *end = in_.w + run_ * runs_ * stride;
    Ints starts[kPanelVectors] = {};
    std::memcpy(starts, in_.offset + panel.channel, panel.width * sizeof(int32_t));
    Ints* w = to + vectors;
    for (int64_t run = 0; run < runs_; ++run) {
      for (int64_t k = 0; k < run_; k += kDepth) {
        const int8_t* rows[kDepth];
        int8_t copies[kDepth][kPanelWidth];
#pragma GCC unroll 4
        for (int j = 0; j < kDepth; ++j) {
          const bool exists = k + j < run_;
          rows[j] = row;
          if (!exists || end - row < kPanelWidth) {
            std::memset(copies[j], 0, kPanelWidth);
            if (exists) std::memcpy(copies[j], row, panel.width);
            rows[j] = copies[j];
          }
          __builtin_prefetch(row + 24 * stride);
          row += exists * stride;
        }
        Ints weights[kPanelVectors];
        interleave(rows, weights);
#pragma GCC unroll 4
        for (int v = 0; v < kPanelVectors; ++v)
          if (v < vectors) starts[v] = without_shift(starts[v], *w++ = weights[v]);
      }
    }
    std::copy_n(starts, vectors, to);
  }

  const Layer& l_;
  const Operands& in_;
  int64_t run_, runs_, row_;
  bool in_place_;               // the input needs no padding and no conversion
  std::vector<int64_t> steps_;  // where in a window each operand of `dot` lies
  std::vector<Panel> panels_;
};

}  // namespace qjax
