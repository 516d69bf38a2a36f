// Makes the GEMM of two folded operands (cast/folded.h) give MXFP8's result.
//
// cuBLASLt multiplies every block under its line's scale, which is too small for an outlier block.
// A kernel then adds what is missing: for each pair of blocks with an outlier among them,
//   (block scale a * block scale b - line scale a * line scale b) * dot(elements a, elements b).
// It is always launched, and returns at once if there is no outlier. What cuBLASLt has summed for
// such a pair is a fraction of the true term, so no large error has to be taken out again.
#pragma once

#include "runtime/gpu.h"
#include "runtime/tensor.h"
#include "runtime/workspace.h"

namespace te {

// A folded operand, and what a scan of its block scales leaves in the workspace.
struct FoldedOperand {
  Copy copy;
  float* line_scales;
  // For each line, bit t % 32 is set if scale tile t holds an outlier block.
  uint32_t* outlier_tiles;
  // For each LineQuad, a bit for each of its lines that has an outlier block.
  uint8_t* outlier_lines;

  FoldedOperand(const Copy& folded, Workspace& workspace);
};

// D's rows are the lines of `rows`, and its columns those of `cols`.
struct Outliers {
  FoldedOperand rows, cols;

  // Fills both operands' arrays. Comes before the GEMM, which reads their line scales.
  void find(const Queue& queue) const;

  // Adds alpha times the outliers' share to D. `device_alpha`, unless null, replaces `alpha`.
  void add_to(const Matrix& d, float alpha, const float* device_alpha, const Queue& queue) const;
};

}  // namespace te
