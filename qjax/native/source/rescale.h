// From int32 sums to a layer's output, by any target's rule.
#pragma once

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
    half_ = by_channel<int32_t>(channels, [=](int64_t c) { return 1 << std::max(right(c) - 1, 0); });
    shifts_left_ = *std::max_element(left_.begin(), left_.end()) > 0;
  }

  template <Rule rule>
  auto function() const {
    return [multipliers = multiplier_.data(), lefts = left_.data(), rights = right_.data(),
            halves = half_.data(), shifts_left = shifts_left_](Ints sum, int64_t c) {
      if (shifts_left) {
        Ints left = load<Ints>(lefts + c), most = splat(INT32_MAX) >> left;
        sum = (Ints)((Words)clamp(sum, ~most, most) << (Words)left);
      }
      Ints multiplier = load<Ints>(multipliers + c), right = load<Ints>(rights + c),
           half = load<Ints>(halves + c);
      Ints high = high_words(sum, multiplier);
      Words low = (Words)sum * (Words)multiplier;
      if (rule == kTwice) {  // half up by 31 bits, and then half away. A comparison gives -1 for true.
        Ints x = high + high + (Ints)(((low >> 30) + 1) >> 1), whole = x >> right;
        return whole - (x - (Ints)((Words)whole << (Words)right) > half - 1 - (x >> 31));
      }
      Ints x = high | (Ints)(low < 1 ? low : 1);  // an odd last bit marks that no tie is exact
      Ints down = rule == kHalfEven ? ~(x >> right) & 1 : rule == kHalfAway ? (Ints)((Words)x >> 31) : Ints{};
      return (x + half - down) >> right;
    };
  }

 private:
  std::vector<int32_t> multiplier_, left_, right_, half_;
  bool shifts_left_ = false;
};

// Where `count` sums in each of some rows belong: from the output's entry `at` on, which is of `channel`.
struct Block {
  const int32_t* sums;
  int64_t rows, count, at, channel;
};

class Rescale {
 public:
  Rescale(const Layer& l, const Operands& in, void* const* results)
      : l_(l),
        codes_(in.codes),
        y_(static_cast<char*>(results[0])),
        sums_(l.keeps_sums ? results[1] : nullptr) {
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
    if (sums_) write(block, static_cast<char*>(sums_), 4, [](Ints sum, int64_t) { return sum; });
    auto real = [ratios = floats_.data()](Ints sum, int64_t c) {
      return __builtin_convertvector(sum, Floats) * load<Floats>(ratios + c);
    };
    switch (l_.rule) {
      case kReal:
        return write(block, y_, 4, [=](Ints sum, int64_t c) { return (Ints)real(sum, c); });
      case kFloat32:
        return write_codes(block, [=](Ints sum, int64_t c) {
          return nearest(clamp(real(sum, c), Floats{} - 0x1p17f, Floats{} + 0x1p17f));
        });
      case kFloat64:
        return write_codes(block, [ratios = doubles_.data()](Ints sum, int64_t c) {
          Ints result;
          for (int lane = 0; lane < kLanes; ++lane) {
            double x = clamp(sum[lane] * ratios[c + lane], -0x1p17, 0x1p17);
            result[lane] = int32_t(x + __builtin_copysign(0x1.fffffffffffffp-2, x));  // half away
          }
          return result;
        });
      case kTwice:
        return write_codes(block, fixed_.function<kTwice>());
      case kHalfEven:
        return write_codes(block, fixed_.function<kHalfEven>());
      case kHalfAway:
        return write_codes(block, fixed_.function<kHalfAway>());
      default:
        return write_codes(block, fixed_.function<kHalfUp>());
    }
  }

 private:
  template <typename Steps>
  void write_codes(const Block& block, Steps steps) const {
    Ints zero = splat(codes_[1]), lowest = codes_[2] - zero, highest = codes_[3] - zero;
    write(block, y_, l_.out_bytes,
          [=](Ints sum, int64_t c) { return clamp(steps(sum, c), lowest, highest) + zero; });
  }

  template <typename Value>
  void write(Block block, char* output, int64_t bytes, Value value) const {
    const int64_t channels = l_.outputs, step = kLanes % channels;
    if (block.count == channels) block.count *= block.rows, block.rows = 1;  // so narrow layers fill vectors
    for (int64_t row = 0; row < block.rows; ++row) {
      const int32_t* sums = block.sums + row * block.count;
      char *to = output + (block.at + row * channels) * bytes, tail[sizeof(Ints)];
      for (int64_t i = 0, c = block.channel; i < block.count; i += kLanes) {
        Ints y = value(load<Ints>(sums + i), c);
        char* place = i + kLanes <= block.count ? to + i * bytes : tail;
        bytes == 1 ? store_bytes(place, y) : bytes == 2 ? store_shorts(place, y) : store(place, y);
        c += step - (c + step >= channels ? channels : 0);
      }
      if (int64_t rest = block.count % kLanes)
        std::memcpy(to + (block.count - rest) * bytes, tail, rest * bytes);
    }
  }

  const Layer& l_;
  const int32_t* codes_;
  char* y_;
  void* sums_;
  FixedPoint fixed_;
  std::vector<float> floats_;
  std::vector<double> doubles_;
};

}  // namespace qjax
