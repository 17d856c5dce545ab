// Sums and matrix products of vectors, lane by lane.
#pragma once

#include <type_traits>

#include "simd.h"

INLINE void prefetch(const float* from, Index count) {
  for (Index at = 0; at < count; at += 16) {
    __builtin_prefetch(from + at);
    asm volatile("");  // or GCC takes the loop to have no effect, and drops it
  }
}

// Rows that are wanted next. Asked for a few lines at a time between blocks of arithmetic, they arrive for
// free.
class Wanted {
 public:
  void set(const float* first, Index rows, Index width, Index stride, Index lines_a_time) {
    row_ = first, rows_ = rows, width_ = width, stride_ = stride, at_ = 0, lines_ = lines_a_time;
  }

  INLINE bool ask() {
    if (rows_ == 0) return false;
    // A row at most, so that the loop has nothing to check.
    const Index end = least(width_, at_ + 16 * lines_);
    for (const float *line = row_ + at_, *last = row_ + end; line < last; line += 16) {
      __builtin_prefetch(line, 0, 2);
      asm volatile("");
    }
    at_ = end;
    if (end == width_ && --rows_ > 0) at_ = 0, row_ += stride_;
    return true;
  }

 private:
  const float* row_ = nullptr;
  Index rows_ = 0, width_ = 0, stride_ = 0, at_ = 0, lines_ = 0;
};

class Ahead {
 public:
  enum Kind { kGradient, kMatrix, kGradChildren, kChildren, kKinds };  // the most urgent first

  Wanted& operator[](Kind kind) { return idle_ = false, wanted_[kind]; }

  INLINE void ask() {
    if (idle_) return;
    for (Wanted& wanted : wanted_)
      if (wanted.ask()) return;
    idle_ = true;
  }

 private:
  Wanted wanted_[kKinds];
  bool idle_ = true;
};

INLINE void clear(Vec* to, Index count) {
  for (Index at = 0; at < count; ++at) to[at] = Vec{};
}

// to[d] += the total over lanes of entry(d), for d below `count`.
template <class Entry>
INLINE void add_totals(float* to, Index count, Entry entry) {
  Index d = 0;
  for (; kLanes > 4 && d + kLanes <= count; d += kLanes) {
    Vec parts[kQuads];
    UNROLL for (int q = 0; q < kQuads; ++q) {
      Vec sums[4];
      entry(d + 4 * q, sums);
      parts[q] = quad_totals(sums);
    }
    *(Loose*)(to + d) += fold_each(parts);
  }
  for (; d + 4 <= count; d += 4) {
    Vec sums[4];
    entry(d, sums);
    store_quad(to + d, load_quad(to + d) + totals(sums));
  }
  for (; d < count; ++d) {
    Vec sums[1];
    entry(d, sums);
    to[d] += total(sums[0]);
  }
}

// to[k] += the total over lanes of sums[k].
template <int N>
INLINE void add_totals(float* to, const Vec (&sums)[N]) {
  if constexpr (N == 1) {
    *to += total(sums[0]);
  } else {
    const Quad found = totals({sums[0], sums[1], sums[N > 2 ? 2 : 0], sums[N - 1]});
    if constexpr (N == 4) return store_quad(to, load_quad(to) + found);
    for (int k = 0; k < N; ++k) to[k] += found[k];
  }
}

#define COUNT(array) int(sizeof(array) / sizeof(Vec))

// A size or a stride that the compiler knows.
template <Index N>
using Fixed = std::integral_constant<Index, N>;
constexpr Fixed<1> one;

// A matrix of vectors, or of floats that are the same in every lane.
template <class T, class Down, class Across>
struct Matrix {
  T* data;
  Down down;
  Across across;
  INLINE T& operator()(Index row, Index column) const { return data[row * down + column * across]; }
};
template <class T, class Down, class Across>
Matrix(T*, Down, Across) -> Matrix<T, Down, Across>;

INLINE Vec widened(Vec v) { return v; }
INLINE Vec widened(float x) { return splat(x); }

// The sums of a block stay in registers, of which x86 before AVX-512 has 16, and the others 32.
#if defined(__x86_64__) && SOMCAPS_LANES < 16
constexpr int kBlockRows = 3;
#else
constexpr int kBlockRows = 4;
#endif

template <int M, int N, class Depth, class A, class B, class Done>
INLINE void product_block(Index m0, Index n0, Depth depth, A a, B b, Done& done) {
  Vec sums[M][N];
  UNROLL for (int m = 0; m < M; ++m) {
    UNROLL for (int n = 0; n < N; ++n) sums[m][n] = widened(a(m0 + m, 0)) * widened(b(n0 + n, 0));
  }
  const auto add = [&](Index k) LAMBDA {
    Vec left[M];
    UNROLL for (int m = 0; m < M; ++m) left[m] = widened(a(m0 + m, k));
    UNROLL for (int n = 0; n < N; ++n) {
      const Vec right = widened(b(n0 + n, k));
      UNROLL for (int m = 0; m < M; ++m) sums[m][n] += left[m] * right;
    }
  };
  if constexpr (std::is_integral_v<Depth>) {
    for (Index k = 1; k < depth; ++k) add(k);
  } else {
    UNROLL for (Index k = 1; k < Depth::value; ++k) add(k);
  }
  UNROLL for (int m = 0; m < M; ++m) done(m0 + m, n0, sums[m]);
}

template <int M, class Depth, class A, class B, class Done>
INLINE void product_rows(Ahead& ahead, Index m, Index columns, Depth depth, A a, B b, Done& done) {
  Index n = 0;
  for (; n + 4 <= columns; n += 4) ahead.ask(), product_block<M, 4>(m, n, depth, a, b, done);
  if (columns - n == 3) product_block<M, 3>(m, n, depth, a, b, done);
  if (columns - n == 2) product_block<M, 2>(m, n, depth, a, b, done);
  if (columns - n == 1) product_block<M, 1>(m, n, depth, a, b, done);
}

// Form sum over k of a(m, k) * b(n, k), lane by lane, and hand it over as done(m, n, a few sums from n on).
template <class Depth, class A, class B, class Done>
__attribute__((noinline)) void product(Ahead& ahead, Index rows, Index columns, Depth depth, A a, B b,
                                       Done done) {
  Index m = 0;
  for (; m + kBlockRows <= rows && rows - m != kBlockRows + 1; m += kBlockRows)
    product_rows<kBlockRows>(ahead, m, columns, depth, a, b, done);
  if (kBlockRows > 3 && rows - m >= 3) product_rows<3>(ahead, m, columns, depth, a, b, done), m += 3;
  for (; m + 2 <= rows; m += 2) product_rows<2>(ahead, m, columns, depth, a, b, done);
  if (m < rows) product_rows<1>(ahead, m, columns, depth, a, b, done);
}

// Two things to do with a product: put it in a matrix, or add it to one.
struct Into {
  Vec* data;
  Index down;
  template <int N>
  INLINE void operator()(Index m, Index n, const Vec (&sums)[N]) const {
    UNROLL for (int k = 0; k < N; ++k) data[m * down + n + k] = sums[k];
  }
};

struct Onto {
  Vec* data;
  Index down;
  template <int N>
  INLINE void operator()(Index m, Index n, const Vec (&sums)[N]) const {
    UNROLL for (int k = 0; k < N; ++k) data[m * down + n + k] += sums[k];
  }
};
