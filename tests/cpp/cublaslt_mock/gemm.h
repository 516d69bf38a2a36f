// The arithmetic of a matmul that has passed the rules.
#pragma once

#include "problem.h"

namespace lt_mock {

// D = alpha * op(A) op(B) + beta * C + bias, in double, rounded once. Refuses non-zero scale
// padding before it writes anything.
void multiply(const Problem& problem, const Buffers& buffers);

}  // namespace lt_mock
