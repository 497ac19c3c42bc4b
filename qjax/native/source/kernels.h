// The one entry to all kernels. It knows nothing of XLA, so that a plain program can test it.
#pragma once

#include "convolution.h"
#include "depthwise.h"
#include "few_rows.h"
#include "matmul.h"

namespace qjax {

// In the order of `KERNELS` in layers.py.
enum Kernel { kConvolution, kDepthwise, kMatmul, kFewRows };

// The first operand holds the kernel's number and then its sizes. The rest are the fields of its operands.
inline void run(const void* const* operands, void* const* results, const Pool& pool) {
  const int32_t* sizes = static_cast<const int32_t*>(operands[0]);
  if (sizes[0] == kFewRows) {
    return few_rows(load<FewRows>(sizes + 1), load<FewRowsOperands>(operands + 1),
                    static_cast<float*>(results[0]), pool);
  }
  const Layer layer = load<Layer>(sizes + 1);
  const Operands in = load<Operands>(operands + 1);
  const Rescale rescale(layer, in, results);
  if (sizes[0] == kDepthwise) return depthwise(layer, in, rescale, pool);
  if (sizes[0] == kMatmul) return matmul(layer, in, rescale, pool);
  Convolution(layer, in).run(std::cref(rescale), pool);
}

}  // namespace qjax
