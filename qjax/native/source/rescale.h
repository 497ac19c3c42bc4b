// From int32 sums to a layer's output, by any target's rule.
#pragma once

#include <numeric>

#include "layer.h"

namespace qjax {

// In the order of `RULES` in layers.py. The last three round a fixed-point product once.
enum Rule { kReal, kFloat32, kFloat64, kTwice, kHalfEven, kHalfAway, kHalfUp };

// `round(sum * multiplier / 2^shift)` in 32-bit lanes, for a multiplier with 31 significant bits.
//
// A sum is first shifted left so far that the product's high word has the bits that the rounding needs. One
// that this would overflow is clamped: its result lies beyond every code either way.
class FixedPoint {
 public:
  FixedPoint() = default;
  FixedPoint(int64_t channels, const int32_t* multipliers, const int8_t* shifts, bool varies, bool twice) {
    auto left = [=](int64_t c) { return std::clamp((twice ? 31 : 34) - shifts[c * varies], 0, 30); };
    auto right = [=](int64_t c) { return std::max(shifts[c * varies] - (twice ? 31 : 32), twice ? 0 : 2); };
    multiplier_ = by_channel<int32_t>(channels, [=](int64_t c) { return multipliers[c * varies]; });
    left_ = by_channel<int32_t>(channels, left);
    right_ = by_channel<int32_t>(channels, right);
  }

  // The function of the sums of the channels from `c` on.
  template <Rule rule>
  auto at(int64_t c) const {
    const Ints multiplier = load<Ints>(&multiplier_[c]), left = load<Ints>(&left_[c]);
    const Ints right = load<Ints>(&right_[c]), most = splat(INT32_MAX) >> left;
    const Ints mask = (Ints)(((Words)splat(1) << (Words)right) - 1), below_half = mask >> 1;
    return [=, shifts_left = any_zero(left == 0)](Ints sum) {
      if (shifts_left) sum = (Ints)((Words)clamp(sum, ~most, most) << (Words)left);
      const Ints high = high_words(sum, multiplier);
      const Words low = (Words)sum * (Words)multiplier;
      if (rule == kTwice) {  // half up by 31 bits, and then half away. A comparison gives -1 for true.
        const Ints x = high + high + (Ints)(((low >> 30) + 1) >> 1);
        return (x >> right) - ((x & mask) > below_half - (x >> 31));
      }
      Ints half = below_half + 1;
      if (rule != kHalfUp && __builtin_expect(any_zero((Ints)low), false)) {  // else there is no tie
        half -= (low == 0) & (rule == kHalfEven ? ~(high >> right) : high >> 31) & 1;
      }
      return (high + half) >> right;
    };
  }

 private:
  std::vector<int32_t> multiplier_, left_, right_;
};

// Rows of `count` sums, which lie `pitch` apart. In the output they lie `stride` apart from its entry `at`
// on, which is of `channel`.
struct Block {
  int32_t* sums;
  int64_t rows, count, pitch, at, stride, channel;
};

class Rescale {
 public:
  Rescale(const Layer& l, const Operands& in, void* const* results)
      : l_(l),
        codes_(in.codes),
        y_(results[0]),
        sums_(l.keeps_sums ? results[1] : nullptr),
        period_(std::lcm(l.outputs, kLanes)) {
    bool varies = l.multipliers > 1;
    auto each = [&](auto type) {
      using T = decltype(type);
      auto values = static_cast<const char*>(in.multiplier);
      return by_channel<T>(l.outputs, [=](int64_t c) { return load<T>(values + c * varies * sizeof(T)); });
    };
    if (l.rule == kFloat64) {
      doubles_ = each(double{});
    } else if (l.rule < kFloat64) {
      floats_ = each(float{});
    } else {
      fixed_ = {l.outputs, static_cast<const int32_t*>(in.multiplier), in.shift, varies, l.rule == kTwice};
    }
  }

  void operator()(const Block& block) const {
    if (sums_) write<4>(block, sums_, [](int64_t) { return [](Ints sum) { return sum; }; });
    auto real = [&](int64_t c) {
      return [ratio = load<Floats>(&floats_[c])](Ints sum) {
        return __builtin_convertvector(sum, Floats) * ratio;
      };
    };
    switch (l_.rule) {
      case kReal:
        return write<4>(block, y_, real);
      case kFloat32:
        return write_codes(block, [&](int64_t c) {
          return [f = real(c)](Ints sum) {
            return nearest(clamp(f(sum), Floats{} - 0x1p17f, Floats{} + 0x1p17f));
          };
        });
      case kFloat64:
        return write_codes(block, [&](int64_t c) {
          return [ratios = &doubles_[c]](Ints sum) {
            Ints result;
            for (int lane = 0; lane < kLanes; ++lane) {
              double x = clamp(sum[lane] * ratios[lane], -0x1p17, 0x1p17);
              result[lane] = int32_t(x + __builtin_copysign(0x1.fffffffffffffp-2, x));  // half away
            }
            return result;
          };
        });
      case kTwice:
        return write_codes(block, [&](int64_t c) { return fixed_.at<kTwice>(c); });
      case kHalfEven:
        return write_codes(block, [&](int64_t c) { return fixed_.at<kHalfEven>(c); });
      case kHalfAway:
        return write_codes(block, [&](int64_t c) { return fixed_.at<kHalfAway>(c); });
      default:
        return write_codes(block, [&](int64_t c) { return fixed_.at<kHalfUp>(c); });
    }
  }

 private:
  template <typename StepsAt>
  void write_codes(const Block& block, StepsAt steps_at) const {
    const Ints zero = splat(codes_[1]), lowest = codes_[2] - zero, highest = codes_[3] - zero;
    auto codes_at = [&](int64_t c) {
      return [=, steps = steps_at(c)](Ints sum) { return clamp(steps(sum), lowest, highest) + zero; };
    };
    l_.out_bytes == 1 ? write<1>(block, y_, codes_at) : write<2>(block, y_, codes_at);
  }

  // It goes down each column of vectors, so that the channels' constants stay in registers.
  template <int kBytes, typename FunctionAt>
  void write(Block block, void* output, FunctionAt function_at) const {
    const int64_t end = (block.rows - 1) * block.pitch + block.count;
    // Contiguous pixels are taken as rows that fill their vectors, however few the channels.
    if (block.count == block.pitch && block.count == block.stride)
      block.count = block.pitch = block.stride = period_;
    for (int64_t column = 0, c = block.channel; column < std::min(block.count, end); column += kLanes) {
      const auto function = function_at(c);
      auto put = [&](int64_t i, char* to) {
        const Ints y = (Ints)function(load<Ints>(block.sums + i));
        kBytes == 1 ? store_bytes(to, y) : kBytes == 2 ? store_shorts(to, y) : store(to, y);
      };
      char *to = static_cast<char*>(output) + (block.at + column) * kBytes, part[sizeof(Ints)];
      int64_t i = column;
      if (column + kLanes <= block.count)
        for (; i + kLanes <= end; i += block.pitch, to += block.stride * kBytes) put(i, to);
      for (; i < end; i += block.pitch, to += block.stride * kBytes) {
        put(i, part);
        std::memcpy(to, part, std::min(block.count - column, end - i) * kBytes);
      }
      for (c += kLanes; c >= l_.outputs;) c -= l_.outputs;
    }
  }

  const Layer& l_;
  const int32_t* codes_;
  void *y_, *sums_;
  int64_t period_;
  FixedPoint fixed_;
  std::vector<float> floats_;
  std::vector<double> doubles_;
};

}  // namespace qjax
