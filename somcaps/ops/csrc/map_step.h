// The whole training step of a shared map; `som_routing` in somcaps/routing/som.py defines it.
#pragma once

#include <cmath>

#include "compete.h"
#include "norms.h"

// Write the softmax of each parent's share of the wins.
inline void win_ratio(float* ratio, const float* wins, Index parents, float count) {
  float peak = wins[0], sum = 0;
  for (Index j = 0; j < parents; ++j) peak = std::fmax(peak, wins[j]);
  for (Index j = 0; j < parents; ++j) sum += ratio[j] = std::exp((wins[j] - peak) / count);
  for (Index j = 0; j < parents; ++j) ratio[j] /= sum;
}

// The moved map goes to `out`. It is also stored, unless no vote counts or an entry is not within `reach`.
inline Index map_step(Call& call) {
  const Index J = call.parents, D = call.dim, children = call.batch * call.children;
  Arena arena(call.workspace);
  Call contest = call;
  float *const won = arena.take<float>(J * D), *const mass = arena.take<float>(3 * J);
  float *const wins = arena.take<float>(J), *const ratio = arena.take<float>(J), *const c = call.out;
  const EachRows each(call, arena, J);
  contest.c = c, contest.out = won, contest.mass = mass;
  contest.workspace = call.workspace ? call.workspace + arena.needed() : nullptr;
  if (!call.workspace) return arena.needed() + compete(contest);

  double counted = call.weights ? 0 : double(children);
  for (Index at = 0; call.weights && at < children; ++at) counted += call.weights[at];
  const float count = float(counted * double(call.shared ? call.columns : 1)), steps = float(call.steps);
  bool sound = count > 0;
  std::memcpy(c, call.map, 4 * J * D), std::memset(wins, 0, 4 * J);
  for (Index step = 0; sound && step < call.steps; ++step) {
    compete(contest);
    for (Index j = 0; j < J; ++j) wins[j] += mass[J + j];
    if (call.use_win_ratio) win_ratio(ratio, wins, J, count);
    for (Index j = 0; j < J; ++j) {
      const float rate = float(call.rate) / count * (call.use_win_ratio ? ratio[j] : 1);
      for (Index at = j * D; at < (j + 1) * D; ++at) {
        c[at] = call.radical ? (c[at] * (steps - 1) + rate * won[at]) / steps
                             : c[at] + rate * (won[at] - mass[j] * c[at]);
        sound &= std::fabs(c[at]) <= float(call.reach);
      }
    }
    each([&](const Rows& r) { r.read(r.v, c), r.normalize(call.move_norm), r.write(c, r.v); });
  }
  if ((call.skipped = !sound)) return 0;
  std::memcpy(call.map, c, 4 * J * D), ++*call.updates;
  for (Index j = 0; j < J; ++j) {
    const float firsts = mass[2 * J + j];
    call.win_counts[j] += std::llrint(call.winners == kTanhWinners ? (firsts + count) / 2 : firsts);
  }
  return 0;
}
