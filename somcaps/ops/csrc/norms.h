// The normalisers and the length of rows of `dim` floats, a row to a lane.
#pragma once

#include "curves.h"
#include "lanes.h"
#include "packing.h"
#include "tasks.h"

// Up to kLanes rows, from `first` on, and three sets of them to work in.
struct Rows {
  Index first, count, dim;
  Vec *v, *g, *spare;

  void read(Vec* to, const float* all) const { pack(to, all + first * dim, count, dim); }
  void write(float* all, const Vec* from, bool add = false) const {
    unpack(all + first * dim, from, count, dim, add);
  }
  Vec read_one(const float* all) const {
    Vec one;
    return pack(&one, all + first, count, 1), one;
  }
  void write_one(float* all, Vec one) const { unpack(all + first, &one, count, 1); }

  // Normalise v, and return its new length.
  Vec normalize(Index norm) const {
    const Stretch s = stretch(v, dim, norm);
    for (Index d = 0; d < dim; ++d) v[d] *= s.gain;
    return s.gain * s.length;
  }

  // Turn g, the gradient of the normalised v, and that of its length, into the gradient of v.
  void through(Index norm, Vec by_length = Vec{}) const {
    const Stretch s = stretch(v, dim, norm);
    Vec along{};
    for (Index d = 0; d < dim; ++d) along += (v[d] *= s.inverse) * g[d];
    along = (norm ? s.bend * along : Vec{}) + (s.gain + s.bend) * by_length;
    for (Index d = 0; d < dim; ++d) g[d] = s.gain * g[d] + along * v[d];
  }
};

// Runs a function on each group of many rows.
class EachRows {
 public:
  EachRows(const Call& call, Arena& arena, Index count)
      : call(call),
        count(count),
        vectors(ceil_div(count, kLanes)),
        tasks(least(vectors, useful_threads(call, 16.0 * double(count * call.dim)))),
        scratch(arena.take<Vec>(tasks * (3 * call.dim + 2))) {}

  template <class Body>
  void operator()(Body body) const {
    run(call, tasks, tasks, [&](Index task, Index) {
      const Index D = call.dim;
      Vec* const own = scratch + task * (3 * D + 2);
      const Range range = share_of(vectors, task, tasks);
      for (Index at = range.begin; at < range.end; ++at)
        body(Rows{at * kLanes, count - at * kLanes, D, own, own + D, own + 2 * D});
    });
  }

 private:
  const Call& call;
  const Index count, vectors, tasks;
  Vec* const scratch;
};

inline Index normalize(const Call& call, bool backward) {
  Arena arena(call.workspace);
  const EachRows each(call, arena, call.batch);
  const bool length = call.norm == kLength;
  if (call.workspace)
    each([&](const Rows& rows) {
      rows.read(rows.v, call.x);
      if (!backward && length) return rows.write_one(call.out, rows.normalize(kNoNorm));
      if (!backward) return rows.normalize(call.norm), rows.write(call.out, rows.v);
      length ? clear(rows.g, call.dim) : rows.read(rows.g, call.grad_out);
      length ? rows.through(kNoNorm, rows.read_one(call.grad_out)) : rows.through(call.norm);
      rows.write(call.grad_x, rows.g);
    });
  return arena.needed();
}
