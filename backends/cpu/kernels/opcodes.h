// One step of an element-wise expression on a block of elements.
#pragma once

#include "ops/expression.h"

namespace ortrain::cpu {

// Blocks are padded to a multiple of this, and the padding is computed too.
inline constexpr int64_t kBlockMultiple = 16;

void apply_term(const Term& term, const float* a, const float* b, const float* c, int64_t count, float* result);
void apply_term(const Term& term, const double* a, const double* b, const double* c, int64_t count, double* result);

// Term by term, with no padding.
void add_to_sums(const float* terms, int64_t count, double* sums);

}  // namespace ortrain::cpu
