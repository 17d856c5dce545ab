// One map competing for the votes of a whole batch; somcaps/ops/reference.py defines it.
//
// The map is folded into the matrices, and the winning children are added up before they are multiplied,
// so no vote is formed unless a norm or a distance needs its length.
#pragma once

#include "curves.h"
#include "tile.h"

class Competition {
 public:
  Competition(const Call& call, Arena& arena, const Grid& grid)
      : call(call),
        J(call.parents),
        D(call.dim),
        Di(call.child_dim),
        S(least(call.batch, 32)),
        rounds(call.shared ? call.columns : 1),
        tile(call, arena, least(ceil_div(grid.vectors, grid.across), 4), S,
             call.norm || call.euclidean || 4 * call.columns * D * Di <= 4 * kCache),
        folded(arena.take<Vec>(tile.max_vectors * rounds * J * Di)),
        pooled(arena.take<Vec>(tile.max_vectors * rounds * J * Di)),
        similarity(arena.take<Vec>(S * J)),
        pull(arena.take<Vec>(S * J)),
        gains(arena.take<Vec>(call.norm ? S * J : 0)),
        votes(arena.take<Vec>(call.norm || call.euclidean ? S * D : 0)),
        taken(arena.take<Mask>(J)),
        tallies(arena.take<Vec>(3 * J)) {}

  void gather(Range vectors, Range samples, float* won, float* tally) {
    clear_rows(won, {0, J}, D), clear_rows(tally, {0, 3}, J);
    for (Index first = vectors.begin; first < vectors.end; first += tile.vectors) {
      tile.move_to(first, vectors.end);
      clear(pooled, tile.vectors * rounds * J * Di), clear(tallies, 3 * J);
      each_matrix([&](Index t, Index k, Index j, Index count, Index at) {
        if (!call.euclidean) tile.fold_in(folded + at, t, k, call.c + j * D, count);
      });
      for (Index b = samples.begin; b < samples.end; b += tile.samples) {
        tile.load_samples(b, samples.end);
        for (Index t = 0; t < tile.vectors; ++t)
          for (Index round = 0; round < rounds; ++round) compete(t, round, (t * rounds + round) * J * Di);
      }
      each_matrix([&](Index t, Index k, Index j, Index count, Index at) {
        product(tile.ahead, count, D, Di, Matrix{pooled + at, Di, one},
                Matrix{tile.matrix(t, k), tile.stride, one},
                [=, D = D](Index row, Index d, const auto& sums)
                    LAMBDA { add_totals(won + (j + row) * D + d, sums); });
      });
      for (Index at = 0; at < 3 * J; ++at) tally[at] += total(tallies[at]);
    }
  }

 private:
  const Call& call;
  const Index J, D, Di, S;
  const Index rounds;  // the votes of a child that each parent sees
  Tile tile;
  Vec* const folded;      // (vectors, rounds, J, Di): each parent as a child sees it
  Vec* const pooled;      // the same shape: the children that each parent has won
  Vec* const similarity;  // (S, J), as are the next two
  Vec* const pull;
  Vec* const gains;
  Vec* const votes;
  Mask* const taken;
  Vec* const tallies;  // (3, J): pull, wins at any rank, wins at the first

  // Call body(t, k, j, count, at) for each matrix k, which `count` parents from j on see, at `at` in
  // `folded`.
  template <class Body>
  INLINE void each_matrix(Body body) {
    for (Index k = 0; k < tile.K; ++k) {
      tile.load_matrix(k);
      const Index j = call.shared ? 0 : k, round = call.shared ? k : 0;
      for (Index t = 0; t < tile.vectors; ++t)
        body(t, k, j, call.shared ? J : 1, ((t * rounds + round) * J + j) * Di);
    }
  }

  INLINE void by_product(Index t, Index round, Index at) {
    const Index count = tile.samples;
    Vec* const x = tile.children(t);
    product(tile.ahead, count, J, Di, Matrix{x, Di, one}, Matrix{folded + at, Di, one}, Into{similarity, J});
    for (Index j = 0; call.norm && j < J; ++j) {
      const bool same = call.shared && j > 0;
      if (!same) tile.form(t, call.shared ? round : j, Into{votes, D});
      for (Index b = 0; b < count; ++b) {
        gains[b * J + j] = same ? gains[b * J] : stretch(votes + b * D, D, call.norm).gain;
        similarity[b * J + j] *= gains[b * J + j];
      }
    }
  }

  // Minus half the squared distance of each parent from its own vote.
  void by_distance(Index t) {
    for (Index j = 0; j < J; ++j) {
      tile.form(t, j, Into{votes, D});
      const float* const c = call.c + j * D;
      for (Index b = 0; b < tile.samples; ++b) {
        const Vec* const vote = votes + b * D;
        const Vec gain = call.norm ? gains[b * J + j] = stretch(vote, D, call.norm).gain : splat(1);
        similarity[b * J + j] = nearness(vote, gain, c, D);
      }
    }
  }

  void compete(Index t, Index round, Index at) {
    const Index count = tile.samples;
    Vec* const x = tile.children(t);
    call.euclidean ? by_distance(t) : by_product(t, round, at);
    for (Index b = 0; b < count; ++b) {
      if (call.winners != kHard)
        share(similarity + b * J, pull + b * J, tile.weight(t, b));
      else if (call.ranks == 1 && !call.use_similarity)
        pick(similarity + b * J, pull + b * J, tile.weight(t, b));
      else
        rank(similarity + b * J, pull + b * J, tile.weight(t, b));
    }
    for (Index cell = 0; call.norm && cell < count * J; ++cell) pull[cell] *= gains[cell];
    product(tile.ahead, J, Di, count, Matrix{pull, one, J}, Matrix{x, one, Di}, Onto{pooled + at, Di});
  }

  // One hard winner, the first among equals.
  INLINE void pick(const Vec* s, Vec* out, Vec weight) {
    const Index J = this->J;
    Vec peak = s[0], *const sums = tallies;
    for (Index j = 1; j < J; ++j) peak = larger(s[j], peak);
    const float theta = call.thetas[0];
    for (Index j = 0; j < J; ++j) {
      const Mask best = s[j] == peak;
      const Vec win = select(best, weight, Vec{});
      weight = select(best, Vec{}, weight);
      sums[j] += out[j] = win * theta, sums[J + j] += win, sums[2 * J + j] += win;
    }
  }

  INLINE void rank(const Vec* s, Vec* out, Vec weight) {
    for (Index j = 0; j < J; ++j) out[j] = Vec{}, taken[j] = Mask{};
    for (Index place = 0; place < call.ranks; ++place) {
      Vec peak = splat(-__builtin_inff());
      for (Index j = 0; j < J; ++j) peak = select(~taken[j] & (s[j] > peak), s[j], peak);
      Mask found{};
      for (Index j = 0; j < J; ++j) {
        const Mask best = (s[j] == peak) & ~(taken[j] | found);
        found |= best, taken[j] |= best;
        const Vec win = select(best, weight, Vec{});
        out[j] += win * (call.use_similarity ? s[j] : splat(call.thetas[place]));
        tallies[J + j] += win;
        if (place == 0) tallies[2 * J + j] += win;
      }
    }
    for (Index j = 0; j < J; ++j) tallies[j] += out[j];
  }

  // Soft winners have no ranks, so the thetas add up.
  INLINE void share(const Vec* s, Vec* out, Vec weight) {
    float thetas = 0;
    for (Index place = 0; place < call.ranks; ++place) thetas += call.thetas[place];
    Vec peak, sum;
    softmax(s, 1, out, 1, J, 1, 1, &peak, &sum);
    for (Index j = 0; j < J; ++j) {
      const Vec win = (call.winners == kSoftmax ? out[j] : 2 * out[j] - 1) * weight,
                wins = win * float(call.ranks);
      out[j] = call.use_similarity ? wins * s[j] : win * thetas;
      tallies[j] += out[j], tallies[J + j] += wins, tallies[2 * J + j] += win;
    }
  }
};

inline Index compete(const Call& call) {
  const double each =
      double(call.children * call.child_dim * call.parents * (call.shared ? call.columns : 1));
  const Grid grid(call, 3 * each * double(call.batch + call.dim));
  Arena arena(call.workspace), counter(nullptr);
  const Summed won(arena, call.out, call.parents * call.dim, grid.tasks());
  const Summed tallies(arena, call.mass, 3 * call.parents, grid.tasks());
  Competition(call, counter, grid);
  if (call.workspace) {
    run(call, grid.workers, grid.tasks(), [&](Index task, Index worker) {
      Arena own(call.workspace, arena.used() + worker * counter.used());
      Competition(call, own, grid)
          .gather(share_of(grid.vectors, task % grid.across, grid.across),
                  share_of(call.batch, task / grid.across, grid.down), won.copy(task), tallies.copy(task));
    });
    won.finish(call), tallies.finish(call);
  }
  return arena.needed() + grid.workers * counter.used();
}
