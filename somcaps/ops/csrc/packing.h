// Moving rows of memory into the lanes of vectors, and back.
#pragma once

#include "simd.h"

// Transpose kLanes rows of `Width` floats, which fill `v`, in log2(Width) shuffles a vector.
template <int Width>
INLINE void rows_to_lanes(Vec (&v)[Width]) {
  Vec next[Width];
  UNROLL for (int done = 1; done < Width; done *= 2) {
    UNROLL for (int e = 0; e < Width / 2; ++e) {
      next[e] = Unzip<0>::of(v[2 * e], v[2 * e + 1]);
      next[Width / 2 + e] = Unzip<1>::of(v[2 * e], v[2 * e + 1]);
    }
    UNROLL for (int e = 0; e < Width; ++e) v[e] = next[e];
  }
}

template <int Width>
INLINE void lanes_to_rows(Vec (&v)[Width]) {
  Vec next[Width];
  UNROLL for (int done = 1; done < Width; done *= 2) {
    UNROLL for (int e = 0; e < Width / 2; ++e) {
      next[2 * e] = Zip<0>::of(v[e], v[Width / 2 + e]);
      next[2 * e + 1] = Zip<1>::of(v[e], v[Width / 2 + e]);
    }
    UNROLL for (int e = 0; e < Width; ++e) v[e] = next[e];
  }
}

#if defined(__AVX512F__) && SOMCAPS_LANES == 16
#define SOMCAPS_MASKS

// With AVX-512, rows of up to 16 floats are padded to `Width` as they are read, and masks keep to those there
// are.
template <int Width>
struct Padded {
  static constexpr int kRows = kLanes / Width;  // in a vector
  const int width, step, floats;

  Padded(Index rows, Index width) : width(int(width)), step(int(kRows * width)), floats(int(rows * width)) {}

  INLINE __mmask16 mask(int k) const {
    return __mmask16((1u << least(step, most(0, floats - k * step))) - 1);
  }
  INLINE int start(int k) const { return int(least(k * step, floats)); }
  INLINE __mmask16 used() const { return __mmask16(((1u << width) - 1) * (0xffffu / ((1u << Width) - 1))); }

  INLINE void pack(Vec* to, const float* from) const {
    Vec v[Width];
    if (floats == kLanes * Width) {
      UNROLL for (int k = 0; k < Width; ++k) v[k] = ((const Loose*)from)[k];
    } else {
      UNROLL for (int k = 0; k < Width; ++k) {
        v[k] = _mm512_maskz_loadu_ps(mask(k), from + start(k));
        if (kRows > 1) v[k] = _mm512_maskz_expand_ps(used(), v[k]);
      }
    }
    rows_to_lanes(v);
    UNROLL for (int e = 0; e < Width; ++e) {
      if (2 * e < Width || e < width) to[e] = v[e];
    }
  }

  INLINE void unpack(float* to, const Vec* from, bool add) const {
    Vec v[Width];
    UNROLL for (int e = 0; e < Width; ++e) v[e] = 2 * e < Width || e < width ? from[e] : Vec{};
    lanes_to_rows(v);
    if (floats == kLanes * Width) {
      UNROLL for (int k = 0; k < Width; ++k)((Loose*)to)[k] = add ? ((Loose*)to)[k] + v[k] : v[k];
      return;
    }
    // Every load comes before the stores, for which it would have to wait.
    UNROLL for (int k = 0; k < Width; ++k) {
      if (kRows > 1) v[k] = _mm512_maskz_compress_ps(used(), v[k]);
      if (add) v[k] += _mm512_maskz_loadu_ps(mask(k), to + start(k));
    }
    UNROLL for (int k = 0; k < Width; ++k) _mm512_mask_storeu_ps(to + start(k), mask(k), v[k]);
  }
};

template <class Body>
INLINE void padded(Index rows, Index width, Body body) {
  if (width > 8) return body(Padded<16>(rows, width));
  if (width > 4) return body(Padded<8>(rows, width));
  if (width > 2) return body(Padded<4>(rows, width));
  width == 2 ? body(Padded<2>(rows, width)) : body(Padded<1>(rows, width));
}
#endif

// Elsewhere a partial vector goes through a whole one on the stack, if its rows are no wider than this.
constexpr Index kStaged = 64;

// Lane l of to[e] becomes from[l * width + e], for the first `rows` rows. The other lanes become 0.
inline void pack(Vec* to, const float* from, Index rows, Index width) {
  rows = least(rows, kLanes);
#ifdef SOMCAPS_MASKS
  if (width <= 16) return padded(rows, width, [=](auto each) LAMBDA { each.pack(to, from); });
#endif
  float staged[kLanes * kStaged];
  if (rows < kLanes && width <= kStaged) {
    std::memset(staged + rows * width, 0, 4 * (kLanes - rows) * width);
    from = (const float*)std::memcpy(staged, from, 4 * rows * width), rows = kLanes;
  }
  if (width == 1) return void(*to = *(const Loose*)from);
  if (rows < kLanes || width < 4) {
    for (Index e = 0; e < width; ++e) to[e] = Vec{};
    for (Index l = 0; l < rows; ++l)
      for (Index e = 0; e < width; ++e) to[e][l] = from[l * width + e];
    return;
  }
  for (Index next = 0; next < width; next += 4) {
    const Index e = least(next, width - 4);  // the last four may overlap those before
    Vec v[4];
    UNROLL for (int k = 0; k < 4; ++k) v[k] = load_quads(from + k * width + e, 4 * width);
    transpose_quads(v);
    UNROLL for (int k = 0; k < 4; ++k) to[e + k] = v[k];
  }
}

INLINE void unpack_whole(float* to, const Vec* from, Index width, bool add) {
  for (Index next = 0; next < width; next += 4) {
    const Index e = least(next, width - 4);
    Vec v[4] = {from[e], from[e + 1], from[e + 2], from[e + 3]};
    UNROLL for (int k = 0; k < 4; ++k) v[k] = add && e + k < next ? Vec{} : v[k];  // added already
    transpose_quads(v);
    UNROLL for (int k = 0; k < 4; ++k) {
      if (add) v[k] += load_quads(to + k * width + e, 4 * width);
      UNROLL for (int q = 0; q < kQuads; ++q) store_quad(to + (4 * q + k) * width + e, quad_of(v[k], q));
    }
  }
}

// The inverse of `pack`. With `add`, it adds to what is there.
inline void unpack(float* to, const Vec* from, Index rows, Index width, bool add = false) {
  rows = least(rows, kLanes);
#ifdef SOMCAPS_MASKS
  if (width <= 16) return padded(rows, width, [=](auto each) LAMBDA { each.unpack(to, from, add); });
#endif
  if (width >= 4 && rows == kLanes) return unpack_whole(to, from, width, add);
  if (width >= 4 && width <= kStaged) {
    float staged[kLanes * kStaged];
    if (add) std::memset(staged, 0, 4 * kLanes * width), std::memcpy(staged, to, 4 * rows * width);
    unpack_whole(staged, from, width, add);
    return void(std::memcpy(to, staged, 4 * rows * width));
  }
  for (Index l = 0; l < rows; ++l)
    for (Index e = 0; e < width; ++e) to[l * width + e] = add ? to[l * width + e] + from[e][l] : from[e][l];
}
