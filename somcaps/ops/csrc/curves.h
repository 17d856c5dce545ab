// The functions that are not linear: lengths, their normalisers, and the softmax. Each works lane by lane.
#pragma once

#include <cfloat>

#include "simd.h"

// What a normaliser does to a vector v of length n, which it takes to length f(n).
// With u = v * inverse, the gradient g of the result gives v the gradient gain * g + bend * (u . g) * u.
struct Stretch {
  Vec length;   // n
  Vec inverse;  // 1 / n, or 0 for a zero vector
  Vec gain;     // f(n) / n
  Vec bend;     // f'(n) - gain
};

// Scaled by its largest entry, a vector has a square that neither overflows nor underflows.
inline void measure_with_care(const Vec* v, Index dim, Vec& length, Vec& inverse) {
  Vec largest{}, squared{};
  for (Index d = 0; d < dim; ++d) largest = larger(magnitude(v[d]), largest);
  const Vec scale = select(largest > FLT_MIN, largest, splat(1)), shrink = 1 / scale;
  for (Index d = 0; d < dim; ++d) squared += (v[d] * shrink) * (v[d] * shrink);
  const Mask zero = squared <= FLT_EPSILON * FLT_EPSILON, usual = (length > 1e-15f) & (length < 1e15f);
  // The other lanes keep their last digits, so that no sample affects another.
  length = select(usual, length, select(zero, Vec{}, scale * root(squared)));
  inverse = select(usual, inverse, select(zero, Vec{}, shrink / root(squared)));
}

INLINE Stretch stretch(const Vec* v, Index dim, Index norm) {
  Vec even{}, odd = dim % 2 ? v[dim - 1] * v[dim - 1] : Vec{};
  BY_FOUR for (Index d = 1; d < dim; d += 2) even += v[d - 1] * v[d - 1], odd += v[d] * v[d];
  Vec n = root(even + odd), inverse = 1 / n;
  if (!every((n > 1e-15f) & (n < 1e15f))) measure_with_care(v, dim, n, inverse);
  if (norm == kNoNorm) return {n, inverse, splat(1), Vec{}};
  if (norm == kUnit || norm == kLength) return {n, inverse, inverse, -inverse};

  const Vec capped = select(n > 1e9f, splat(1e9f), n), power = capped * capped;
  if (norm == kSquash) {
    const Vec share = 1 / (1 + power), gain = select(n > 1.0f, power * share * inverse, capped * share);
    return {n, inverse, gain, gain * (2 * share - 1)};
  }
  // Near zero, tanh(n) / n comes from its series, since 1 - exp(-2n) cancels.
  const Mask near = n < 0.3f;
  const Vec series =
      1 + power * (-1.0f / 3 + power * (2.0f / 15 + power * (-17.0f / 315 + power * (62.0f / 2835))));
  const Vec faded = decay(-2 * capped), f = select(near, n * series, (1 - faded) / (1 + faded));
  const Vec gain = select(near, series, f * inverse);
  return {n, inverse, gain, 4 * faded / ((1 + faded) * (1 + faded)) - gain};
}

// -|gain * v - c|^2 / 2, from the differences: far from the origin the terms of its expansion would cancel.
INLINE Vec nearness(const Vec* v, Vec gain, const float* c, Index dim) {
  Vec sum{};
  for (Index d = 0; d < dim; ++d) sum += (gain * v[d] - c[d]) * (gain * v[d] - c[d]);
  return sum * -0.5f;
}

// Write the softmax over the parents of `rate` times logits (parents, count), for a positive rate. Rows are
// `from` apart in the logits and `to` in the result, which may replace them. If all are -inf, all become 0.
// Going along the rows keeps the reads in order, and many sums under way at once.
INLINE void softmax(const Vec* logits, Index from, Vec* out, Index to, Index parents, Index count, float rate,
                    Vec* peaks, Vec* sums) {
  for (Index b = 0; b < count; ++b) peaks[b] = splat(-FLT_MAX), sums[b] = Vec{};
  for (Index j = 0; j < parents; ++j)
    for (Index b = 0; b < count; ++b) peaks[b] = larger(logits[j * from + b], peaks[b]);
  for (Index j = 0; j < parents; ++j)
    for (Index b = 0; b < count; ++b)
      sums[b] += out[j * to + b] = decay(logits[j * from + b] - peaks[b], rate);
  for (Index b = 0; b < count; ++b) sums[b] = select(sums[b] == 0.0f, Vec{}, 1 / sums[b]);
  for (Index j = 0; j < parents; ++j)
    for (Index b = 0; b < count; ++b) out[j * to + b] *= sums[b];
}
