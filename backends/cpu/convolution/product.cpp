#include "backends/cpu/convolution/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/convolution/product.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortrain::cpu::HWY_NAMESPACE {
namespace {

// The sums of a block stay in registers, of which AVX-512 and NEON have 32 and the others 16.
constexpr int kMostVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

// The distance between the rows of `a` is a constant where it can be, which saves a register for each of them.
// It is 1 if `a` is transposed.
constexpr int64_t kAnyStride = 0;

template <int64_t kStride, int kRows, int kVectors>
HWY_NOINLINE void multiply_block(const Product& product, const float* a, const float* b, float* c,
                                 Lookahead& lookahead) {
  const int64_t row_stride = kStride == kAnyStride ? product.a.row_stride : kStride;
  const int64_t a_step = kStride == 1 ? product.a.row_stride : 1;
  const int64_t b_step = product.b.row_stride;
  const Lookahead::Lines lines = lookahead.take(product.depth * kRows * kVectors * kLanes, product.depth);
  Floats sums[kRows][kVectors];
  const auto for_each_sum = [&](auto body) ORTRAIN_INLINE {
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) body(row, vector);
    }
  };
  const auto step = [&]() ORTRAIN_INLINE {
    for_each_sum([&](int row, int vector) ORTRAIN_INLINE {
      sums[row][vector] =
          hn::MulAdd(splat(a[row * row_stride]), hn::LoadU(kFloats, b + vector * kLanes), sums[row][vector]);
    });
    a += a_step;
    b += b_step;
  };

  for_each_sum([&](int row, int vector) ORTRAIN_INLINE { sums[row][vector] = hn::Zero(kFloats); });
  const float* end = b + product.depth * b_step;
  for (const float *line = lines.first, *last = line + lines.count * kLine; line != last; line += kLine) {
    __builtin_prefetch(line, 0, 2);
    step();
  }
  while (b != end) step();

  const int64_t c_step = product.c.row_stride;
  if (product.accumulate) {
    const float* earlier = c;
    for_each_sum([&](int row, int vector) ORTRAIN_INLINE {
      sums[row][vector] = hn::Add(sums[row][vector], hn::LoadU(kFloats, earlier + vector * kLanes));
      if (vector == kVectors - 1) advance(earlier, c_step);
    });
  }
  for_each_sum([&](int row, int vector) ORTRAIN_INLINE {
    hn::StoreU(sums[row][vector], kFloats, c + vector * kLanes);
    if (vector == kVectors - 1) advance(c, c_step);
  });
}

template <int64_t kStride, int kVectors>
HWY_INLINE void multiply_columns(const Product& product, const float* a, const float* b, float* c,
                                 Lookahead& lookahead) {
  int64_t left = product.rows;
  const auto take = [&]<int kRows>() ORTRAIN_INLINE {
    // Two blocks of four rows are faster than one of six and one of two.
    for (; left >= kRows && (kRows != 6 || left != 8); left -= kRows) {
      multiply_block<kStride, kRows, kVectors>(product, a, b, c, lookahead);
      a += kRows * (kStride == 1 ? 1 : product.a.row_stride);
      c += kRows * product.c.row_stride;
    }
  };
  if constexpr (kMostVectors == 4 && kVectors <= 2) {
    if constexpr (kStride != kAnyStride) take.template operator()<12>();
    take.template operator()<8>();
  } else {
    take.template operator()<6>();
  }
  take.template operator()<4>();
  take.template operator()<1>();
}

template <int64_t kStride>
void multiply_batch(const Product& product, Lookahead& lookahead) {
  for (int64_t matrix = 0; matrix < product.batch; ++matrix) {
    const float* a = product.a.data + matrix * product.a.batch_stride;
    for (int64_t column = 0; column < product.columns; column += kMostVectors * kLanes) {
      const float* b = product.b.data + matrix * product.b.batch_stride + column;
      float* c = product.c.data + matrix * product.c.batch_stride + column;
      const int64_t left = product.columns - column;
      if (left > (kMostVectors - 1) * kLanes) {
        multiply_columns<kStride, kMostVectors>(product, a, b, c, lookahead);
      } else if (left <= kLanes) {
        multiply_columns<kStride, 1>(product, a, b, c, lookahead);
      } else if (left <= 2 * kLanes) {
        multiply_columns<kStride, 2>(product, a, b, c, lookahead);
      } else {
        multiply_columns<kStride, kMostVectors - 1>(product, a, b, c, lookahead);
      }
    }
  }
}

int64_t lanes() { return kLanes; }

void multiply_panels(const Product& product, Lookahead& lookahead) {
  if (product.transpose_a) return multiply_batch<1>(product, lookahead);
  if (product.a.row_stride == kPanel) return multiply_batch<kPanel>(product, lookahead);
  if (product.a.row_stride == kPanel / 2) return multiply_batch<kPanel / 2>(product, lookahead);
  multiply_batch<kAnyStride>(product, lookahead);
}

}  // namespace
}  // namespace ortrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortrain::cpu {

HWY_EXPORT(lanes);
HWY_EXPORT(multiply_panels);

int64_t vector_lanes() { return HWY_DYNAMIC_DISPATCH(lanes)(); }

void multiply(const Product& product, Lookahead& lookahead) {
  HWY_DYNAMIC_DISPATCH(multiply_panels)(product, lookahead);
}

}  // namespace ortrain::cpu
#endif
