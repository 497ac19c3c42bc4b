// Products of two activations, [batch, width, inputs] and [batch, inputs, outputs], each with a zero point.
#pragma once

#include "convolution.h"

namespace qjax {

// With signed bytes A and B, which lie da and db below their steps, a sum is
// sum(A * B) + da * sum(B + db) + db * sum(A). So each matrix B is the weight of a dense layer.
inline void matmul(const Layer& all, const Operands& in, const Rescale& rescale, const Pool& pool) {
  Layer l = all;
  l.batch = 1;
  const int64_t rows = l.width, depth = l.inputs, columns = l.outputs;
  const uint8_t a_flip = l.is_unsigned ? 128 : 0, b_flip = l.weight_is_unsigned ? 128 : 0;
  const int32_t da = a_flip - in.codes[0], db = b_flip - *in.offset;
  const Pool alone{1, nullptr};
  const bool by_matrices = all.batch >= 2 * pool.threads;
  const int64_t workers = pool.workers(all.pixels() * columns * (depth + 64), kProductsPerWorker);

  share(pool, by_matrices ? workers : 1, all.batch, [&](Tasks& tasks) {
    std::vector<int8_t> signed_b(depth * columns);
    std::vector<int32_t> column_terms(columns), row_terms(rows);
    Operands own = in;
    own.w = signed_b.data(), own.offset = column_terms.data();
    const Convolution dense(l, own);
    for (int64_t matrix; tasks.next(matrix);) {
      own.x = in.x + matrix * rows * depth;
      std::fill(column_terms.begin(), column_terms.end(), int32_t(depth) * db);
      for (int64_t k = 0; k < depth; ++k) {
        const int8_t* __restrict from = in.w + (matrix * depth + k) * columns;
        int8_t* __restrict to = &signed_b[k * columns];
        int32_t* __restrict terms = column_terms.data();
        for (int64_t n = 0; n < columns; ++n) terms[n] += to[n] = from[n] ^ b_flip;
      }
      for (int32_t& term : column_terms) term *= da;
      for (int64_t m = 0; m < rows; ++m) {
        int32_t total = 0;
        for (int64_t k = 0; k < depth; ++k) total += int8_t(own.x[m * depth + k] ^ a_flip);
        row_terms[m] = db * total;
      }
      auto finish = [&](Block block) {
        for (int64_t m = 0; m < block.rows; ++m) {
          const int32_t term = row_terms[block.at / columns + m];
          for (int64_t n = 0; n < block.count; ++n) block.sums[m * block.count + n] += term;
        }
        block.at += matrix * rows * columns;
        rescale(block);
      };
      dense.run(finish, by_matrices ? alone : pool);
    }
  });
}

}  // namespace qjax
