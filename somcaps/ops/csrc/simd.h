// Vectors, through the extensions of GCC and Clang. The compiler's flags choose their width.
#pragma once

#include <cstring>
#include <utility>

#include "call.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

// A build may set another width, so that any machine can test the logic of each.
#ifndef SOMCAPS_LANES
#if defined(__AVX512F__)
#define SOMCAPS_LANES 16
#elif defined(__AVX2__)
#define SOMCAPS_LANES 8
#else
#define SOMCAPS_LANES 4
#endif
#endif

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define BY_FOUR _Pragma("GCC unroll 4")
#define UNROLL _Pragma("GCC unroll 16")

constexpr int kLanes = SOMCAPS_LANES;
constexpr int kQuads = kLanes / 4;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Mask __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float Loose __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));  // at any address
typedef float Quad __attribute__((vector_size(16)));

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec select(Mask which, Vec a, Vec b) { return (Vec)((which & (Mask)a) | (~which & (Mask)b)); }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec magnitude(Vec a) { return (Vec)((Bits)a & 0x7fffffffu); }

// GCC takes the loop a lane at a time.
INLINE Vec root(Vec a) {
#if SOMCAPS_LANES == 16 && defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, a);
#elif SOMCAPS_LANES == 8 && defined(__AVX2__)
  return _mm256_sqrt_ps(a);
#elif SOMCAPS_LANES == 4 && defined(__SSE2__)
  return _mm_sqrt_ps(a);
#else
  for (int lane = 0; lane < kLanes; ++lane) a[lane] = __builtin_sqrtf(a[lane]);
  return a;
#endif
}

INLINE bool every(Mask holds) {
#if SOMCAPS_LANES == 16 && defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)holds) == 0xffff;
#elif SOMCAPS_LANES == 8 && defined(__AVX2__)
  return _mm256_movemask_ps((__m256)holds) == 0xff;
#else
  int all = -1;
  for (int lane = 0; lane < kLanes; ++lane) all &= holds[lane];
  return all;
#endif
}

// exp(rate * x) for rate * x <= 0. What would be subnormal, and slow, is 0. NaN stays.
INLINE Vec decay(Vec x, float rate = 1) {
  const float rounder = 12582912.0f + 127;  // 1.5 * 2^23: adding it leaves an exponent in the low bits
  const Vec twos = x * (rate * 1.44269504f), shifted = twos + rounder, r = twos - (shifted - rounder);
  Vec series = r * 1.32647272e-3f + 9.67151264e-3f;  // of 2^r, to two units in the last place
  series = ((series * r + 5.55073374e-2f) * r + 2.40222421e-1f) * r + 6.93146978e-1f;
  return select(twos < -115.0f, Vec{}, (series * r + 1.0f) * (Vec)((Bits)shifted << 23));
}

INLINE Quad load_quad(const float* from) {
  Quad quad;
  std::memcpy(&quad, from, sizeof quad);
  return quad;
}

INLINE void store_quad(float* to, Quad quad) { std::memcpy(to, &quad, sizeof quad); }

// Quad q of the result is the four floats at from + q * stride.
INLINE Vec load_quads(const float* from, [[maybe_unused]] Index stride) {
#if SOMCAPS_LANES == 16 && defined(__AVX512F__)
  __m512 all = _mm512_castps128_ps512(load_quad(from));
  all = _mm512_insertf32x4(all, load_quad(from + stride), 1);
  all = _mm512_insertf32x4(all, load_quad(from + 2 * stride), 2);
  return _mm512_insertf32x4(all, load_quad(from + 3 * stride), 3);
#elif SOMCAPS_LANES == 8 && defined(__AVX2__)
  return _mm256_insertf128_ps(_mm256_castps128_ps256(load_quad(from)), load_quad(from + stride), 1);
#else
  Vec all;
  for (int q = 0; q < kQuads; ++q) std::memcpy((char*)&all + 16 * q, from + q * stride, 16);
  return all;
#endif
}

INLINE Quad quad_of(Vec all, int q) {
  return Quad{all[4 * q], all[4 * q + 1], all[4 * q + 2], all[4 * q + 3]};
}

// Lane l of the result is entry Pattern::source(l) of `a` and `b` laid end to end.
template <class Pattern, int... Lane>
INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(Lane)...);
#else
  return __builtin_shuffle(a, b, Mask{Pattern::source(Lane)...});
#endif
}

template <class Pattern>
struct Shuffle {
  static INLINE Vec of(Vec a, Vec b) {
    return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>{});
  }
};

// Within each quad, pick the entries A, B, C and D from the four of `a` (0-3) and the four of `b` (4-7).
template <int A, int B, int C, int D>
struct Mix : Shuffle<Mix<A, B, C, D>> {
  static constexpr int source(int lane) {
    const int picks[] = {A, B, C, D};
    return lane / 4 * 4 + picks[lane % 4] % 4 + picks[lane % 4] / 4 * kLanes;
  }
};

// The even or the odd entries.
template <int Odd>
struct Unzip : Shuffle<Unzip<Odd>> {
  static constexpr int source(int lane) { return 2 * lane + Odd; }
};

// The first or the second halves of `a` and `b`, taking turns.
template <int Half>
struct Zip : Shuffle<Zip<Half>> {
  static constexpr int source(int lane) { return Half * kLanes / 2 + lane / 2 + lane % 2 * kLanes; }
};

// Transpose each of the 4 x 4 blocks that lie side by side in four vectors.
INLINE void transpose_quads(Vec (&v)[4]) {
  const Vec a = Mix<0, 1, 4, 5>::of(v[0], v[1]), b = Mix<2, 3, 6, 7>::of(v[0], v[1]);
  const Vec c = Mix<0, 1, 4, 5>::of(v[2], v[3]), d = Mix<2, 3, 6, 7>::of(v[2], v[3]);
  v[0] = Mix<0, 2, 4, 6>::of(a, c), v[1] = Mix<1, 3, 5, 7>::of(a, c);
  v[2] = Mix<0, 2, 4, 6>::of(b, d), v[3] = Mix<1, 3, 5, 7>::of(b, d);
}

INLINE Quad fold(Vec all) {
  Quad sum = quad_of(all, 0);
  UNROLL for (int q = 1; q < kQuads; ++q) sum += quad_of(all, q);
  return sum;
}

INLINE float total(Vec all) {
  const Quad sum = fold(all);
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// Entry k of each quad is that quad's total in v[k].
INLINE Vec quad_totals(const Vec (&v)[4]) {
  const Vec a = Mix<0, 1, 4, 5>::of(v[0], v[1]) + Mix<2, 3, 6, 7>::of(v[0], v[1]);
  const Vec b = Mix<0, 1, 4, 5>::of(v[2], v[3]) + Mix<2, 3, 6, 7>::of(v[2], v[3]);
  return Mix<0, 2, 4, 6>::of(a, b) + Mix<1, 3, 5, 7>::of(a, b);
}

// The totals of four vectors, for little more than the cost of one.
INLINE Quad totals(const Vec (&v)[4]) { return fold(quad_totals(v)); }

// The even or the odd quads.
template <int Odd>
struct UnzipQuads : Shuffle<UnzipQuads<Odd>> {
  static constexpr int source(int lane) { return (lane / 4 * 2 + Odd) * 4 + lane % 4; }
};

// Quad q of the result is fold(v[q]).
INLINE Vec fold_each(Vec (&v)[kQuads]) {
  UNROLL for (int count = kQuads / 2; count > 0; count /= 2) {
    UNROLL for (int q = 0; q < count; ++q) {
      v[q] = UnzipQuads<0>::of(v[2 * q], v[2 * q + 1]) + UnzipQuads<1>::of(v[2 * q], v[2 * q + 1]);
    }
  }
  return v[0];
}
