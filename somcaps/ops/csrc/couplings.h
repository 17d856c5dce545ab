// The couplings of a tile's votes and their gradients: what lies between the products of a pass.
#pragma once

#include "curves.h"
#include "tile.h"

// What the first step of a pass compares the votes with.
enum Opening { kOwn, kShared, kNoParents };

struct Work {
  Index steps;
  Opening opening;
  const float *c, *g;  // (steps, B, J, D)
  bool backward = false;
  bool sums = false;      // whether the first step adds up its votes: times A forward, and times ds backward
  bool tally = false;     // whether it adds up A
  bool last = false;      // whether it finds the gradients of the children, the matrices and the weights
  Vec* votes = nullptr;   // all of them, (vectors, J, B, D), if they are few enough to hold
  Vec* shares = nullptr;  // likewise the couplings, (steps, vectors, J, B), unless votes are measured
  bool formed = false;    // whether an earlier pass has put the votes there
};

class Couplings {
 protected:
  const Call& call;
  const Work& work;
  const Index J, D, Di;
  Tile tile;
  const Index S, cells;
  const bool stretched;  // whether the votes that are added up have a norm
  const bool measured;   // whether their lengths are needed
  // (steps, 2, J, vectors, S): each vote's products with a step's c and g, which become their factors in dv.
  Vec* const factors;
  Stretch* const stretches;  // (J, vectors, S)
  Vec* const near;           // likewise: -|u - c|^2 / 2, for the normalised vote u
  Vec* const radial;         // likewise: the factor in dv of the unit vote

  Couplings(const Call& call, const Work& work, Arena& arena, const Tile& tile)
      : call(call),
        work(work),
        J(call.parents),
        D(call.dim),
        Di(call.child_dim),
        tile(tile),
        S(tile.max_samples),
        cells(tile.max_vectors * J * S),
        stretched(call.norm && !call.cosine),
        measured(call.euclidean || stretched ||
                 (call.norm && (work.opening != kNoParents || work.steps > 1))),
        factors(arena.take<Vec>((work.backward ? 2 * work.steps : 1) * cells)),
        stretches(arena.take<Stretch>(measured ? cells : 0)),
        near(arena.take<Vec>(call.euclidean ? cells : 0)),
        radial(arena.take<Vec>(measured && work.last ? cells : 0)),
        a(arena.take<Vec>(work.backward ? J * S : 0)),
        peaks(arena.take<Vec>(S)),
        sums(arena.take<Vec>(S)) {}

  // A c or a g, for the block's first sample and parent 0, and its entry for each vote.
  struct Term {
    const float* rows;
    Vec* cells;
  };

  // Term 2 * step is that step's c, and the next its g.
  Term term(Index index) const {
    const Index first = (index / 2 * call.batch + tile.sample) * J * D;
    return {(index % 2 ? work.g : work.c) + first, factors + index * cells};
  }

  Index cell(Index j, Index t, Index b = 0) const { return (j * tile.max_vectors + t) * S + b; }
  bool soft(Index step) const { return step > 0 || work.opening != kNoParents; }

  // Where the block's first sample lies in what is held.
  Index held(Index j, Index t) const { return ((tile.first + t) * J + j) * call.batch + tile.sample; }
  Vec* shares(Index step, Index j, Index t) const {
    return work.shares + step * ceil_div(call.children, kLanes) * J * call.batch + held(j, t);
  }

  // The terms whose products with the votes the backward pass needs. One with c gives the couplings again,
  // and one with g the gradient of a coupling, of a weight, or of a length.
  Range compared() const {
    const bool by_g = stretched || call.grad_weights;
    return {soft(0) ? 0 : by_g ? 1 : 2, call.detach && !by_g ? 1 : 2 * work.steps};
  }

  // The terms from this one on make up dv.
  Index first_factor() const { return !soft(0) || call.detach; }

  // Turn the products with c into the couplings times the weights.
  void share() {
    for (Index t = 0; t < tile.vectors; ++t) {
      Vec* const out = factors + cell(0, t);
      couple(0, t, out, cell(1, 0));
      for (Index j = 0; work.shares && j < J; ++j)
        for (Index b = 0; b < tile.samples; ++b) shares(0, j, t)[b] = out[cell(j, 0, b)];
      if (call.weights || tile.present(t) < kLanes)
        for (Index j = 0; j < J; ++j)
          for (Index b = 0; b < tile.samples; ++b) out[cell(j, 0, b)] *= tile.weight(t, b);
    }
  }

  // Turn the products with every step's c and g into their factors.
  void share_backward(float* grad_c) {
    if (measured && work.last) clear(radial, cells);
    for (Index t = 0; t < tile.vectors; ++t)
      for (Index step = 0; step < work.steps; ++step) {
        if (!work.shares) couple(step, t, a, S);
        measured ? through_softmax<true>(step, t, grad_c) : through_softmax<false>(step, t, grad_c);
      }
  }

 private:
  Vec* const a;  // (J, S): going backward, one step's couplings
  Vec* const peaks;
  Vec* const sums;

  // Write a step's couplings (J, samples), in rows `stride` apart.
  void couple(Index step, Index t, Vec* out, Index stride) {
    const Index count = tile.samples, down = cell(1, 0);
    const bool soft = this->soft(step), whole = !soft && call.summed, gained = call.norm && !call.euclidean;
    const float sharpness = float(call.sharpness), share = whole ? 1 : 1 / float(J);
    const float* const bias = call.bias && !whole ? call.bias + tile.sample * J : nullptr;
    const Vec* const by_c = (call.euclidean ? near : term(2 * step).cells) + cell(0, t);
    if (soft && !gained && !bias && sharpness > 0)
      return softmax(by_c, down, out, stride, J, count, sharpness, peaks, sums);
    for (Index j = 0; j < J; ++j) {
      Vec* const row = out + j * stride;
      const Stretch* const own = gained && soft ? stretches + cell(j, t) : nullptr;
      for (Index b = 0; b < count; ++b)
        row[b] =
            !soft ? splat(share) : by_c[j * down + b] * (own ? sharpness * own[b].gain : splat(sharpness));
      for (Index b = 0; bias && b < count; ++b) row[b] += bias[b * J + j];
    }
    if (soft || bias) softmax(out, stride, out, stride, J, count, 1, peaks, sums);
  }

  // Turn a step's products with c and g into their factors, given its couplings.
  template <bool Measured>
  void through_softmax(Index step, Index t, float* grad_c) {
    const Index count = tile.samples, J = this->J;
    const bool soft = this->soft(step), through = soft && !call.detach,
               stretched = Measured && this->stretched;
    const bool by_g = through || stretched || call.grad_weights;
    const float* const grad_mass = Measured && call.euclidean ? call.grad_mass : nullptr;
    const float sharpness = float(call.sharpness);
    Vec *const of_c = term(2 * step).cells, *const of_g = term(2 * step + 1).cells, *const means = sums;
    const Vec *const a = work.shares ? shares(step, 0, t) : this->a, *const weights = &tile.weight(t, 0);
    const Index down = work.shares ? call.batch : S;
    const auto by_coupling = [&](Index at, Index j, Index b) LAMBDA {
      const Vec product = stretched ? of_g[at] * stretches[at].gain : of_g[at];
      return grad_mass ? product + grad_mass[(tile.sample + b) * J + j] : product;
    };
    clear(means, count);
    for (Index j = 0; by_g && j < J; ++j)
      for (Index b = 0, at = cell(j, t); b < count; ++b, ++at)
        means[b] += a[j * down + b] * by_coupling(at, j, b);
    for (Index b = 0; work.last && call.grad_weights && b < count; ++b)
      unpack(call.grad_weights + (tile.sample + b) * call.children + tile.child(t), means + b,
             tile.present(t), 1, step > 0);
    for (Index j = 0; j < J; ++j)
      for (Index b = 0, at = cell(j, t); b < count; ++b, ++at) {
        Vec coupling = a[j * down + b] * weights[b];
        Vec ds = through ? sharpness * coupling * (by_coupling(at, j, b) - means[b]) : Vec{};
        if constexpr (Measured) {
          const Stretch& s = stretches[at];
          if (work.last) {
            // The unit vote's product with the gradient of the normalised one.
            Vec along = stretched ? coupling * (of_g[at] * s.inverse) : Vec{};
            if (through) along += ds * (of_c[at] * s.inverse);
            radial[at] += along * s.bend;
          }
          if (call.euclidean && through) by_distance(j, t, b, ds, grad_c);
          ds *= s.gain, coupling = stretched ? coupling * s.gain : coupling;
        }
        of_c[at] = ds, of_g[at] = coupling;
      }
  }

  // A logit by distance has the gradient c - u at the normalised vote u, and u - c at the parent.
  void by_distance(Index j, Index t, Index b, Vec ds, float* grad_c) {
    const Stretch& s = stretches[cell(j, t, b)];
    radial[cell(j, t, b)] -= ds * s.gain * s.length * (s.gain + s.bend);
    const Index row = ((tile.sample + b) * J + j) * D;
    const float sum = total(ds);
    for (Index d = 0; grad_c && d < D; ++d) grad_c[row + d] -= sum * work.c[row + d];
  }
};
