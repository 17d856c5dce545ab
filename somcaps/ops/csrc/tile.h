// A few vectors of children, one child to a lane, with their matrices and a block of samples.
//
// With children in the lanes, a batch of one is as well vectorised as any, the softmax over parents needs no
// shuffle, and the gradient of a matrix has one writer.
#pragma once

#include "lanes.h"
#include "packing.h"
#include "tasks.h"

// What a task may hold in a core's second-level cache, in vectors.
constexpr Index kCache = 256 * 1024 / sizeof(Vec);

struct Tile {
  const Call& call;
  const Index Di, D, K;
  const Index max_vectors, max_samples;
  const bool resident;  // whether all K matrices stay packed, or each is packed again when it is needed
  const Index lead;     // how many rows make a few KB
  const Index stride;   // between the rows of a matrix; the spare vector spreads them over the cache's sets
  Vec* const w;         // (K or 1, D, vectors, Di)
  Vec* const x;         // (vectors, samples, Di)
  Vec* const weights;   // (vectors, samples); 0 in a lane past the last child
  Index first = 0, vectors = 0, sample = 0, samples = 0;
  Index packed = 0;  // how many resident matrices are ready
  Index blocks = 0;  // how many blocks of samples these children have seen
  mutable Ahead ahead;

  Tile(const Call& call, Arena& arena, Index max_vectors, Index max_samples, bool resident)
      : call(call),
        Di(call.child_dim),
        D(call.dim),
        K(call.columns),
        max_vectors(max_vectors),
        max_samples(max_samples),
        resident(resident),
        lead(ceil_div(2048, max_vectors * Di * Index(sizeof(Vec)))),
        stride(max_vectors * Di + 1),
        w(arena.take<Vec>((resident ? K : 1) * D * stride)),
        x(arena.take<Vec>(max_vectors * max_samples * Di)),
        weights(arena.take<Vec>(max_vectors * max_samples)) {}

  Index child(Index t) const { return (first + t) * kLanes; }
  Index present(Index t) const { return call.children - child(t); }
  Vec* matrix(Index t, Index k) const { return w + (resident ? k : 0) * D * stride + t * Di; }
  Vec* children(Index t) const { return x + t * max_samples * Di; }
  Vec& weight(Index t, Index b) const { return weights[t * max_samples + b]; }

  Index row_floats() const { return least(vectors * kLanes, present(0)) * Di; }

  // Where vector t starts in a row of the children or the matrices.
  Index offset(Index row, Index t) const { return (row * call.children + child(t)) * Di; }

  // Rows lie far apart, where the processor does not look ahead by itself.
  void look_ahead(const float* rows, Index row, Index count) const {
    if (row + lead < count) prefetch(rows + offset(row + lead, 0), row_floats());
  }

  void move_to(Index from, Index end) {
    first = from, vectors = least(max_vectors, end - from), packed = blocks = 0;
  }

  // Make matrix k ready. The first pass after `move_to` must ask for them in order.
  void load_matrix(Index k) {
    if (resident && k < packed) return;
    for (Index d = 0, row = k * D; d < D; ++d, ++row) {
      look_ahead(call.w, row, K * D);
      for (Index t = 0; t < vectors; ++t)
        pack(matrix(t, k) + d * stride, call.w + offset(row, t), present(t), Di);
    }
    packed = k + 1;
    if (k + 1 < K) want(ahead[Ahead::kMatrix], call.w, k + 1);
  }

  // Have the products that follow fetch matrix k of `all`, the matrices or their gradient.
  void want(Wanted& wanted, const float* all, Index k) const {
    wanted.set(all + offset(k * D, 0), D, row_floats(), call.children * Di,
               least(32, ceil_div(16 * kLanes, most(samples, 1))));
  }

  // A pass over votes that are held needs only the weights, and not the `children`.
  void load_samples(Index from, Index end, bool children = true) {
    sample = from, samples = least(max_samples, end - from), ++blocks;
    Vec lane{};
    for (int l = 0; l < kLanes; ++l) lane[l] = float(l);
    for (Index b = 0; b < samples; ++b) {
      if (children) look_ahead(call.x, from + b, end);
      for (Index t = 0; t < vectors; ++t) {
        if (children) pack(this->children(t) + b * Di, call.x + offset(from + b, t), present(t), Di);
        if (call.weights)
          pack(&weight(t, b), call.weights + (from + b) * call.children + child(t), present(t), 1);
        else
          weight(t, b) = select(lane < float(present(t)), splat(1), Vec{});
      }
    }
    if (children)
      want_samples(ahead[Ahead::kChildren], call.x, from + samples, least(max_samples, end - from - samples));
  }

  // The inverse of `load_samples`, for a gradient that lies as the children do.
  void store_children(float* all, const Vec* from) const {
    for (Index b = 0; b < samples; ++b)
      for (Index t = 0; t < vectors; ++t)
        unpack(all + offset(sample + b, t), from + (t * max_samples + b) * Di, present(t), Di);
  }

  void want_samples(Wanted& wanted, const float* all, Index from, Index count) const {
    if (count > 0) wanted.set(all + offset(from, 0), count, row_floats(), call.children * Di, 8);
  }

  // Form the votes (samples, D) by matrix k, and hand them over as `product` does.
  template <class Done>
  INLINE void form(Index t, Index k, Done done) const {
    const auto multiply = [&](auto size) {
      product(ahead, samples, D, size, Matrix{children(t), size, one}, Matrix{matrix(t, k), stride, one},
              done);
    };
    // The usual size gains by a loop without a counter.
    Di == 8 ? multiply(Fixed<8>{}) : multiply(Di);
  }

  // Fold `count` parents (count, D) into matrix k: a similarity is then to[j] . x, for `to` (count, Di).
  void fold_in(Vec* to, Index t, Index k, const float* parents, Index count) const {
    product(ahead, count, Di, D, Matrix{parents, D, one}, Matrix{matrix(t, k), one, stride}, Into{to, Di});
  }
};
