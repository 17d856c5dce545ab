// One pass over the votes, for one soft step or for the gradients of some.
//
// A block's votes are formed once, compared with the parents, and used again after the softmax. With g the
// gradient of what a step has won:
//   dA = v . g      ds = A (dA - sum over j of A dA)      dv = sum over the steps of A g + ds c
//   dc = sum over i of ds v      dx = sum over j of W' dv      dW = sum over b of dv x'
#pragma once

#include "couplings.h"

// How much of the problem a task holds at a time.
struct Blocking {
  Index vectors, samples;
  bool resident;  // see Tile
  bool keep;      // whether the votes wait in the cache for their second use, or are formed again

  Blocking(const Call& call, const Grid& grid, const Work& work) {
    const Index votes = call.parents * call.dim, batch = ceil_div(call.batch, grid.down);
    const Index matrix = votes * call.child_dim, share = ceil_div(grid.vectors, grid.across);
    // Matrices that outgrow the cache are fetched for each block of samples, so those blocks are larger.
    const Index even = ceil_div(batch, ceil_div(batch, matrix > kCache ? 32 : work.steps > 2 ? 12 : 20));
    samples = least(batch, ceil_div(even, kBlockRows) * kBlockRows);
    // Two vectors halve the sums across lanes, unless their matrices would push each other out.
    // Those that cannot stay in any case are read in longer runs.
    vectors = least(share, matrix > 4 * kCache ? 3 : matrix > kCache / 2 ? 1 : 2);
    resident = vectors * matrix <= 4 * kCache;
    keep = vectors * samples * votes <= 8 * kCache;
  }
};

class Pass : Couplings {
 public:
  Pass(const Call& call, const Work& work, Arena& arena, const Blocking& blocking)
      : Couplings(call, work, arena,
                  Tile(call, arena, blocking.vectors, blocking.samples, blocking.resident)),
        folded(!work.backward && !measured && work.opening != kOwn && !work.votes),
        keep(work.votes || (blocking.keep && !folded && (work.sums || measured))),
        hold(blocking.resident && blocking.samples < call.batch),
        v(arena.take<Vec>(folded || work.votes ? 0 : (keep ? J : 1) * blocking.vectors * S * D)),
        seen(arena.take<Vec>(folded ? J * blocking.vectors * Di : 0)),
        dv(arena.take<Vec>(work.last ? S * D : 0)),
        dx(arena.take<Vec>(work.last ? blocking.vectors * S * Di : 0)),
        dw(arena.take<Vec>(work.last && call.grad_w ? (hold ? J : 1) * blocking.vectors * D * Di : 0)),
        scaled(arena.take<Vec>(kBlockRows * tile.stride)) {}

  void run(Range vectors, Range samples, float* by_parent, float* tally, float* grad_w) {
    clear_rows(by_parent, samples, J * D), clear_rows(tally, samples, J);
    for (Index t = vectors.begin; t < vectors.end; t += tile.vectors) {
      tile.move_to(t, vectors.end);
      for (Index b = samples.begin; b < samples.end; b += tile.samples) {
        tile.load_samples(b, samples.end, !work.formed || work.last);
        if (!work.backward)
          forward(by_parent, tally);
        else
          backward(by_parent, grad_w, b == samples.begin, b + tile.samples == samples.end);
      }
    }
  }

 private:
  const bool folded;  // whether parents that all samples share are folded into the matrices
  const bool keep;
  const bool hold;  // whether the gradients of the matrices add up here over the blocks, or in the output
  // Between the terms that are compared, which are the g alone if the couplings are held.
  const Index every = work.backward && work.shares ? 2 : 1;
  Vec* const v;     // (J or 1, vectors, S, D): the votes
  Vec* const seen;  // (J, vectors, Di): W' c
  Vec* const dv;
  Vec* const dx;
  Vec* const dw;
  Vec* const scaled;  // (a few samples, vectors, Di)

  Vec* grad_matrix(Index t, Index j) const { return dw + ((hold ? j : 0) * tile.max_vectors + t) * D * Di; }
  Vec* votes(Index j, Index t) const {
    if (work.votes) return work.votes + held(j, t) * D;
    return v + cell(keep ? j : 0, t) * D;
  }

  // Call body(count, first) on runs of up to four terms, with a count that the compiler knows.
  template <class Body>
  static INLINE void by_fours(Index first, Index end, Body body) {
    for (; first + 4 <= end; first += 4) body(Fixed<4>{}, first);
    if (end - first == 3) body(Fixed<3>{}, first);
    if (end - first == 2) body(Fixed<2>{}, first);
    if (end - first == 1) body(Fixed<1>{}, first);
  }

  void forward(float* won, float* mass) {
    folded ? compare_folded() : compare(!soft(0) || call.euclidean, 1);
    share();
    if (mass) add_lanes(mass, factors);
    for (Index j = 0; j < J; ++j) {
      for (Index t = 0; stretched && t < tile.vectors; ++t)
        for (Index b = 0, at = cell(j, t); b < tile.samples; ++b, ++at) factors[at] *= stretches[at].gain;
      keep ? gather(won, j) : (tile.load_matrix(j), pool(won, j));
    }
  }

  void backward(float* grad_c, float* grad_w, bool first, bool last) {
    const bool by_x = work.last && call.grad_x;
    if (by_x) tile.want_samples(tile.ahead[Ahead::kGradChildren], call.grad_x, tile.sample, tile.samples);
    compare(compared().begin, compared().end);
    share_backward(grad_c);
    for (Index j = 0; j < J; ++j) {
      const bool again = !keep && measured;
      if (again || by_x || (grad_c && !keep)) tile.load_matrix(j);
      if (grad_w && (last || !hold)) tile.want(tile.ahead[Ahead::kGradient], grad_w, j);
      for (Index t = 0; again && t < tile.vectors; ++t) tile.form(t, j, Into{votes(j, t), D});
      if (grad_c) keep || again ? gather(grad_c, j) : pool(grad_c, j);
      for (Index t = 0; (grad_w || by_x) && t < tile.vectors; ++t) to_factors(t, j, first || !hold);
      if (grad_w && (last || !hold)) store_grad_w(grad_w, j, !(first || hold));
    }
    if (by_x) tile.store_children(call.grad_x, dx);
  }

  // Form the votes, measure them, and take their products with the terms from `first` to `end`.
  void compare(Index first, Index end) {
    first += every == 2 && first % 2 == 0;
    for (Index j = 0; j < J; ++j) {
      if (!work.formed) tile.load_matrix(j);
      if (first >= end && !measured && !keep) continue;
      for (Index t = 0; !work.formed && t < tile.vectors; ++t) tile.form(t, j, Into{votes(j, t), D});
      by_fours(0, ceil_div(end - first, every), [&](auto count, Index done) LAMBDA {
        const Index from = first + every * done;
        for (Index t = 0; t + 1 < tile.vectors; t += 2) dots<count, 2>(from, j, t);
        if (tile.vectors % 2) dots<count, 1>(from, j, tile.vectors - 1);
      });
      for (Index t = 0; t < tile.vectors; ++t) {
        const Vec* const out = votes(j, t);
        for (Index b = 0, at = cell(j, t); measured && b < tile.samples; ++b, ++at) {
          stretches[at] = stretch(out + b * D, D, call.norm);
          if (call.euclidean)
            near[at] = nearness(out + b * D, stretches[at].gain, term(0).rows + (b * J + j) * D, D);
        }
      }
    }
  }

  // Take the products of the votes for parent j with N terms. Each entry of a term serves `Vectors` votes.
  template <int N, int Samples, int Vectors>
  INLINE void dots(const Term (&terms)[N], Index j, Index t, Index b) const {
    const Index D = this->D, down = J * D, row = b * down + j * D, at = cell(j, t, b), S = this->S;
    const Vec* const vote = votes(j, t) + b * D;
    const Index apart = work.votes ? J * call.batch : S;
    Vec sums[N][Samples][Vectors] = {};
    for (Index d = 0; d < D; ++d) {
      UNROLL for (int m = 0; m < Samples; ++m) {
        UNROLL for (int n = 0; n < N; ++n) {
          const Vec entry = splat(terms[n].rows[row + m * down + d]);
          UNROLL for (int u = 0; u < Vectors; ++u) sums[n][m][u] += entry * vote[(u * apart + m) * D + d];
        }
      }
    }
    UNROLL for (int k = 0; k < N * Samples * Vectors; ++k) {
      const int n = k / (Samples * Vectors), m = k / Vectors % Samples, u = k % Vectors;
      terms[n].cells[at + u * S + m] = sums[n][m][u];
    }
  }

  template <int N, int Vectors>
  __attribute__((noinline)) void dots(Index first, Index j, Index t) const {
    constexpr int kSamples = N * Vectors > 4 ? 1 : N * Vectors > 2 ? 2 : 3;
    Term terms[N];
    UNROLL for (int n = 0; n < N; ++n) terms[n] = term(first + every * n);
    Index b = 0;
    for (; b + kSamples <= tile.samples; b += kSamples) dots<N, kSamples, Vectors>(terms, j, t, b);
    for (; b < tile.samples; ++b) dots<N, 1, Vectors>(terms, j, t, b);
  }

  // A similarity is x . (W' c), and W' c serves every block of samples.
  void compare_folded() {
    const Index T = tile.max_vectors;
    for (Index j = 0; soft(0) && tile.blocks == 1 && j < J; ++j) {
      tile.load_matrix(j);
      for (Index t = 0; t < tile.vectors; ++t) tile.fold_in(seen + (j * T + t) * Di, t, j, work.c + j * D, 1);
    }
    for (Index t = 0; soft(0) && t < tile.vectors; ++t)
      product(tile.ahead, J, tile.samples, Di, Matrix{seen + t * Di, T * Di, one},
              Matrix{tile.children(t), Di, one}, Into{factors + cell(0, t), cell(1, 0)});
  }

  // to[b, j] += the sum over children of one entry a vote.
  void add_lanes(float* to, const Vec* entries) const {
    for (Index b = 0; b < tile.samples; ++b)
      add_totals(to + (tile.sample + b) * J, J, [&](Index j, auto& sums) LAMBDA {
        UNROLL for (int k = 0; k < COUNT(sums); ++k) sums[k] = entries[cell(j + k, 0, b)];
        for (Index t = 1; t < tile.vectors; ++t) {
          UNROLL for (int k = 0; k < COUNT(sums); ++k) sums[k] += entries[cell(j + k, t, b)];
        }
      });
  }

  // to[b, j] += the sum over children of the first term's factors times the votes.
  void gather(float* to, Index j) const {
    const Index count = tile.vectors, samples = tile.samples, D = this->D, S = this->S, stride = J * D;
    const Vec *factor = factors + cell(j, 0), *vote = votes(j, 0);
    const Index apart = (work.votes ? J * call.batch : S) * D;
    to += (tile.sample * J + j) * D;
    for (Index b = 0; b < samples; ++b, ++factor, vote += D, to += stride)
      add_totals(to, D, [=](Index d, auto& sums) LAMBDA {
        UNROLL for (int k = 0; k < COUNT(sums); ++k) sums[k] = factor[0] * vote[d + k];
        for (Index t = 1; t < count; ++t) {
          UNROLL for (int k = 0; k < COUNT(sums); ++k) sums[k] += factor[t * S] * vote[t * apart + d + k];
        }
      });
  }

  // The same without the votes: the factors go into the children, and one product adds up all the vectors.
  void pool(float* to, Index j) const {
    const Index Di = this->Di, stride = tile.stride;
    for (Index first = 0; first < tile.samples; first += kBlockRows) {
      const Index count = least(kBlockRows, tile.samples - first);
      for (Index b = 0; b < count; ++b)
        for (Index t = 0; t < tile.vectors; ++t) {
          const Vec factor = factors[cell(j, t, first + b)], *const x = tile.children(t) + (first + b) * Di;
          Vec* const out = scaled + b * stride + t * Di;
          BY_FOUR for (Index e = 0; e < Di; ++e) out[e] = factor * x[e];
        }
      product(tile.ahead, count, D, tile.vectors * Di, Matrix{scaled, stride, one},
              Matrix{tile.matrix(0, j), stride, one},
              [out = to + ((tile.sample + first) * J + j) * D, down = J * D](
                  Index b, Index d, const auto& sums) LAMBDA { add_totals(out + b * down + d, sums); });
    }
  }

  // Add some terms times their factors to dv.
  template <int N, bool Add>
  __attribute__((noinline)) void add_terms(Index first, Index j, Index t) const {
    Term terms[N];
    UNROLL for (int n = 0; n < N; ++n) terms[n] = term(first + n);
    const Index D = this->D, down = J * D, at = cell(j, t), count = tile.samples;
    Vec* out = dv;
    for (Index b = 0, row = j * D; b < count; ++b, row += down, out += D) {
      Vec factor[N];
      UNROLL for (int n = 0; n < N; ++n) factor[n] = terms[n].cells[at + b];
      BY_FOUR for (Index d = 0; d < D; ++d) {
        Vec sum = Add ? out[d] + factor[0] * terms[0].rows[row + d] : factor[0] * terms[0].rows[row + d];
        UNROLL for (int n = 1; n < N; ++n) sum += factor[n] * terms[n].rows[row + d];
        out[d] = sum;
      }
    }
  }

  // Form dv, and pass it on to the children and the matrices.
  void to_factors(Index t, Index j, bool first_block) {
    const Index D = this->D, Di = this->Di, samples = tile.samples, first = first_factor();
    by_fours(first, 2 * work.steps, [&](auto count, Index from) LAMBDA {
      from == first ? add_terms<count, false>(from, j, t) : add_terms<count, true>(from, j, t);
    });
    for (Index b = 0, at = cell(j, t); measured && b < samples; ++b, ++at) {
      Vec* const out = dv + b * D;
      const Vec of_unit = radial[at], inverse = stretches[at].inverse, *const vote = votes(j, t) + b * D;
      BY_FOUR for (Index d = 0; d < D; ++d) out[d] += of_unit * (vote[d] * inverse);
    }
    const auto sum_up = [this](bool first, Vec* to, Index rows, Index columns, Index depth, auto left,
                               auto right) {
      if (first) return product(tile.ahead, rows, columns, depth, left, right, Into{to, columns});
      product(tile.ahead, rows, columns, depth, left, right, Onto{to, columns});
    };
    if (call.grad_x)
      sum_up(j == 0, dx + t * S * Di, samples, Di, D, Matrix{dv, D, one},
             Matrix{tile.matrix(t, j), one, tile.stride});
    if (call.grad_w)
      sum_up(first_block, grad_matrix(t, j), D, Di, samples, Matrix{dv, one, D},
             Matrix{tile.children(t), one, Di});
  }

  void store_grad_w(float* to, Index j, bool add) const {
    for (Index d = 0, row = j * D; d < D; ++d, ++row) {
      tile.look_ahead(to, row, J * D);
      for (Index t = 0; t < tile.vectors; ++t)
        unpack(to + tile.offset(row, t), grad_matrix(t, j) + d * Di, tile.present(t), Di, add);
    }
  }
};
