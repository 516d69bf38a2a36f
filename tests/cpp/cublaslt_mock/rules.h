// The documented rules of cuBLASLt. Each function throws a Refusal for the first one broken.
//
// A rule that only newer releases enforce holds here for every version, since a caller has to
// satisfy them all. The version decides only which features and known bugs exist.
#pragma once

#include "problem.h"

namespace lt_mock {

// For both the heuristic and the matmul.
void check_problem(const Platform& platform, const Problem& problem);

// For the heuristic, after check_problem.
void check_preference(const Problem& problem, const Preference& preference);

// For the matmul, after check_problem.
void check_buffers(const Problem& problem, const Buffers& buffers);
void check_plan(const Plan& plan, const Problem& problem, const Buffers& buffers);

}  // namespace lt_mock
