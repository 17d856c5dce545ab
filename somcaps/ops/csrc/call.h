// The C interface. somcaps/ops/library.py mirrors `Call` field by field, and checks every tensor first.
#pragma once

#include <cstdint>

using Index = std::int64_t;

enum Norm : Index { kNoNorm, kSquash, kTanh, kUnit, kLength };
enum Winners : Index { kHard, kSoftmax, kTanhWinners };

// GOMP_parallel of the OpenMP runtime that torch has loaded.
using Fork = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// Arrays are contiguous, and null where absent or not wanted. An output is written whole.
struct Call {
  Index batch, children, child_dim;  // B, I, Di
  Index columns, parents, dim;       // K, J, D; K = J unless the votes are shared
  Index norm, euclidean;             // the norm is that of the votes
  // A SoftRule; see somcaps/ops/rule.py.
  Index steps, move_norm, capsule_norm, accumulate, summed, cosine, detach, own_parents;
  Index shared, winners, ranks, use_similarity;  // a competition
  Index radical, use_win_ratio;                  // and the map's update, which also has steps and a move_norm
  Index skipped;                                 // set if that update was not stored
  Index gaps, wide;  // of a search: whether NaN is skipped, and whether x and c hold doubles
  Index threads;
  double rate, sharpness, reach;
  Fork fork;
  float* workspace;
  const float* x;          // (B, I, Di)
  const float* w;          // (K, D, I, Di)
  const float* c;          // (B, J, D) if own_parents, else (J, D)
  const float* bias;       // (B, J)
  const float* weights;    // (B, I)
  const float* thetas;     // (ranks)
  const float* grad_out;   // (B, J, D)
  const float* grad_mass;  // (B, J)
  float* out;
  float* mass;
  float* trail;  // (2, steps, B, J, D): the parents of each step, then its sums, for the backward pass
  float* held;   // (D + steps, B, J, I rounded up to 16), in an order of the kernels' own, and aligned
  float* grad_x;
  float* grad_w;
  float* grad_c;  // (B, J, D), whatever the shape of c, and as if c had its norm already
  float* grad_weights;
  float* map;         // (J, D)
  Index* win_counts;  // (J)
  Index* updates;     // how often the map has moved
};
