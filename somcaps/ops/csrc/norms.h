// The normalisers and the length, for `batch` vectors of size `dim`. In PyTorch each is a dozen operators.
#pragma once

#include "curves.h"
#include "packing.h"
#include "tasks.h"

inline void normalize_rows(const Call& call, Index row, Vec* v, Vec* g, bool backward) {
  const Index D = call.dim, rows = call.batch - row;
  pack(v, call.x + row * D, rows, D);
  const Stretch s = stretch(v, D, call.norm);
  if (!backward) {
    if (call.norm == kLength) return unpack(call.out + row, &s.length, rows, 1);
    for (Index d = 0; d < D; ++d) v[d] *= s.gain;
    return unpack(call.out + row * D, v, rows, D);
  }
  for (Index d = 0; d < D; ++d) v[d] *= s.inverse;
  if (call.norm == kLength) {
    pack(g, call.grad_out + row, rows, 1);
    for (Index d = 0; d < D; ++d) v[d] *= g[0];
  } else {
    pack(g, call.grad_out + row * D, rows, D);
    Vec along{};
    for (Index d = 0; d < D; ++d) along += v[d] * g[d];
    for (Index d = 0; d < D; ++d) v[d] = s.gain * g[d] + (s.bend * along) * v[d];
  }
  unpack(call.grad_x + row * D, v, rows, D);
}

inline Index normalize(const Call& call, bool backward) {
  const Index vectors = ceil_div(call.batch, kLanes);
  const Index tasks = least(vectors, useful_threads(call, 16.0 * double(call.batch * call.dim)));
  constexpr Index kStacked = 64;
  if (tasks == 1 && call.dim <= kStacked) {
    Vec v[kStacked], g[kStacked];
    for (Index at = 0; at < vectors; ++at) normalize_rows(call, at * kLanes, v, g, backward);
    return 0;
  }
  Arena counter(nullptr);
  counter.take<Vec>(call.dim), counter.take<Vec>(call.dim);
  if (call.workspace)
    run(call, tasks, tasks, [&](Index task, Index) {
      Arena own(call.workspace, task * counter.used());
      Vec *const v = own.take<Vec>(call.dim), *const g = own.take<Vec>(call.dim);
      const Range range = share_of(vectors, task, tasks);
      for (Index at = range.begin; at < range.end; ++at) normalize_rows(call, at * kLanes, v, g, backward);
    });
  return counter.needed() + (tasks - 1) * counter.used();
}
