// The `ranks` nearest of `parents` nodes to each of `batch` points, with no distances stored.
//
// The nodes lie in blocks, one to a lane. Differences decide, since they do not cancel. Products take half
// the work, so they go first and rule out all but `ranks` blocks. Where their rounding leaves a doubt, as
// among tight clusters that lie far apart, the point is measured against every block.
#pragma once

#include <cmath>
#include <limits>

#include "packing.h"
#include "tasks.h"

// The products of kDown vectors of points with kAcross nodes stay in registers.
constexpr int kDown = 3, kAcross = kLanes == 16 ? 8 : 4;
constexpr Index kTilePoints = kDown * kLanes;
// Below this no product of two vectors overflows.
constexpr float kLargestSquare = 1e36f;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

// The nodes, times a power of two that keeps squares in range. T is float or double.
template <class T>
struct Nodes {
  // The lanes of a block fill kParts registers, of kWidth entries each.
  typedef T Part __attribute__((vector_size(sizeof(Vec))));
  static constexpr int kParts = sizeof(T) / 4, kWidth = kLanes / kParts;

  const Index J, D, blocks;
  const float shrink;  // 1 less what rounding can add to a cost, as a share of the squared lengths
  Part* const whole;   // (blocks, D, kParts)
  T* const centre;     // (D)
  Vec* const centred;  // (blocks, D)
  Vec* const halves;   // (blocks): shrink |centred|^2 / 2, and infinity past the last node
  T scale = 1;
  bool moderate = true;  // whether products can be trusted

  Nodes(const Call& call, Arena& arena)
      : J(call.parents),
        D(call.dim),
        blocks(ceil_div(J, kLanes)),
        shrink(1 - float(D + 8) * 0x1p-23f),
        whole((Part*)arena.take<Vec>(blocks * D * kParts)),
        centre(arena.take<T>(D)),
        centred(arena.take<Vec>(blocks * D)),
        halves(arena.take<Vec>(blocks)) {}

  void load(const T* from) {
    for (Index block = 0; block < blocks; ++block) {
      const Index count = least(kLanes, J - block * kLanes);
      const T* const rows = from + block * kLanes * D;
      if constexpr (kParts == 1) {
        pack((Vec*)whole + block * D, rows, count, D);
      } else {
        for (Index d = 0; d < D; ++d)
          for (Index l = 0; l < kLanes; ++l)
            whole[(block * D + d) * kParts + l / kWidth][l % kWidth] = l < count ? rows[l * D + d] : 0;
      }
    }
    choose_scale();
    for (Index d = 0; d < D; ++d) {
      Part sum{};
      for (Index block = 0; block < blocks; ++block)
        for (int p = 0; p < kParts; ++p) sum += whole[(block * D + d) * kParts + p] *= scale;
      centre[d] = 0;
      for (int l = 0; l < kWidth; ++l) centre[d] += sum[l];
      centre[d] /= T(J);
    }
    for (Index block = 0; block < blocks; ++block) {
      const Index count = least(kLanes, J - block * kLanes);
      const Vec squares = pack_centred(centred + block * D, from + block * kLanes * D, count);
      for (Index l = 0; l < kLanes; ++l) {
        halves[block][l] = l < count ? squares[l] * shrink / 2 : kInfinity;
        moderate &= l >= count || squares[l] < kLargestSquare;
      }
    }
  }

  // Bring the largest finite entry to about 2^32.
  void choose_scale() {
    Part sizes{};
    for (Index at = 0; at < blocks * D * kParts; ++at) {
      const Part entry = whole[at], size = entry > -entry ? entry : -entry;
      const Part finite = size < T(kInfinity) ? size : Part{};
      sizes = finite > sizes ? finite : sizes;
    }
    T largest = 0;
    for (int l = 0; l < kWidth; ++l) largest = sizes[l] > largest ? sizes[l] : largest;
    const Index highest = std::numeric_limits<T>::max_exponent - 2;
    if (largest > 0) scale = std::ldexp(T(1), int(least(32 - std::ilogb(largest), highest)));
  }

  // Put up to kLanes rows, less the centre, in the lanes of `to`. Return their squared lengths.
  Vec pack_centred(Vec* to, const T* rows, Index count) const {
    Vec squares{};
    if constexpr (kParts == 1) pack(to, rows, count, D);
    for (Index d = 0; d < D; ++d) {
      if constexpr (kParts == 1) {
        to[d] = to[d] * scale - centre[d];
      } else {
        for (Index l = 0; l < kLanes; ++l)
          to[d][l] = l < count ? float(rows[l * D + d] * scale - centre[d]) : 0;
      }
      squares += to[d] * to[d];
    }
    return squares;
  }
};

// For a tile of points, the `ranks` blocks of least cost |c|^2 / 2 - x . c, and the least cost in any other.
template <class T>
struct Shortlist {
  const Nodes<T>& nodes;
  const Index ranks;
  Vec* const points;   // (kDown, D)
  Vec* const costs;    // (ranks + 1, kDown), in order
  Mask* const blocks;  // (ranks, kDown)
  Vec squares[kDown];

  Shortlist(const Nodes<T>& nodes, Index ranks, Arena& arena)
      : nodes(nodes),
        ranks(ranks),
        points(arena.take<Vec>(kDown * nodes.D)),
        costs(arena.take<Vec>((ranks + 1) * kDown)),
        blocks(arena.take<Mask>(ranks * kDown)) {}

  void draw_up(const T* rows, Index count) {
    const Index D = nodes.D;
    for (Index v = 0; v < kDown; ++v) {
      const Index first = v * kLanes < count ? v * kLanes : 0;  // a spare vector repeats the first
      squares[v] = nodes.pack_centred(points + v * D, rows + first * D, count - first);
    }
    for (Index at = 0; at < (ranks + 1) * kDown; ++at) costs[at] = splat(kInfinity);
    for (Index at = 0; at < ranks * kDown; ++at) blocks[at] = Mask{};
    for (Index block = 0; block < nodes.blocks; ++block) {
      Vec lowest[kDown];
      UNROLL for (int lane = 0; lane < kLanes; lane += kAcross) multiply(block, lane, lowest);
      UNROLL for (int v = 0; v < kDown; ++v) enter(v, lowest[v], Mask{} + std::int32_t(block));
    }
  }

  // Lower `lowest` to the costs of kAcross nodes of a block.
  INLINE void multiply(Index block, int lane, Vec (&lowest)[kDown]) const {
    const Index D = nodes.D;
    const float* c = (const float*)(nodes.centred + block * D) + lane;
    Vec sums[kDown][kAcross];
    UNROLL for (int n = 0; n < kAcross; ++n) {
      const Vec half = splat(((const float*)(nodes.halves + block))[lane + n]);
      UNROLL for (int v = 0; v < kDown; ++v) sums[v][n] = half;
    }
    const Vec *x = points, *const end = points + D;
    do {
      UNROLL for (int n = 0; n < kAcross; ++n) {
        UNROLL for (int v = 0; v < kDown; ++v) sums[v][n] -= x[v * D] * c[n];
      }
    } while (c += kLanes, ++x < end);
    UNROLL for (int v = 0; v < kDown; ++v) {
      UNROLL for (int n = 1; n < kAcross; ++n) sums[v][0] = smaller(sums[v][0], sums[v][n]);
      lowest[v] = lane == 0 ? sums[v][0] : smaller(lowest[v], sums[v][0]);
    }
  }

  INLINE void enter(Index at, Vec cost, Mask block) const {
    for (const Index end = ranks * kDown; at < end; at += kDown) {
      const Vec held = costs[at];
      const Mask swapped = (cost < held) & (block ^ blocks[at]);
      costs[at] = smaller(cost, held), cost = larger(cost, held);
      blocks[at] ^= swapped, block ^= swapped;
    }
    costs[at] = smaller(cost, costs[at]);
  }

  Index block(Index point, Index rank) const { return blocks[rank * kDown + point / kLanes][point % kLanes]; }
  float square(Index point) const { return squares[point / kLanes][point % kLanes]; }

  // No node outside the list has a smaller squared distance than this.
  float bound(Index point) const {
    return square(point) * nodes.shrink + 2 * costs[ranks * kDown + point / kLanes][point % kLanes];
  }
};

// One point's nearest nodes so far, by differences. A distance that is NaN counts as infinite.
template <class T>
struct Ranking {
  using Part = typename Nodes<T>::Part;
  static constexpr int kParts = Nodes<T>::kParts;

  const Nodes<T>& nodes;
  const Index ranks;
  T* const distances;  // (ranks)
  const T* point = nullptr;
  Index* found = nullptr;

  Ranking(const Nodes<T>& nodes, Index ranks, Arena& arena)
      : nodes(nodes), ranks(ranks), distances(arena.take<T>(ranks)) {}

  void start(const T* next, Index* out) {
    point = next, found = out;
    for (Index rank = 0; rank < ranks; ++rank) distances[rank] = kInfinity, found[rank] = nodes.J;
  }

  T last() const { return distances[ranks - 1]; }

  template <bool Euclidean, bool Gaps>
  INLINE void offer(Index block) {
    const Part* const c = nodes.whole + block * nodes.D * kParts;
    Part sums[4][kParts] = {};
    const auto add = [&](Index d, Part(&sum)[kParts]) LAMBDA {
      const Part x = point[d] * nodes.scale - Part{};
      UNROLL for (int p = 0; p < kParts; ++p) {
        Part step = x - c[d * kParts + p];
        if (Gaps) step = x == x ? step : Part{};
        sum[p] += Euclidean ? step * step : step > -step ? step : -step;
      }
    };
    Index d = 0;
    for (; d + 4 <= nodes.D; d += 4) {
      UNROLL for (int k = 0; k < 4; ++k) add(d + k, sums[k]);
    }
    for (; d < nodes.D; ++d) add(d, sums[0]);

    T each[kLanes];
    UNROLL for (int p = 0; p < kParts; ++p) {
      const Part sum = (sums[0][p] + sums[1][p]) + (sums[2][p] + sums[3][p]);
      const Part far = T(kInfinity) - Part{}, distance = sum < far ? sum : far;
      std::memcpy(each + p * kLanes / kParts, &distance, sizeof distance);
    }
    for (Index l = 0, j = block * kLanes, end = least(kLanes, nodes.J - j); l < end; ++l)
      if (each[l] <= last()) insert(each[l], j + l);
  }

  INLINE void insert(T distance, Index node) {
    for (Index rank = ranks - 1; rank >= 0; --rank) {
      if (distance > distances[rank] || (distance == distances[rank] && node > found[rank])) return;
      if (rank + 1 < ranks) distances[rank + 1] = distances[rank], found[rank + 1] = found[rank];
      distances[rank] = distance, found[rank] = node;
    }
  }

  template <bool Euclidean, bool Gaps>
  void offer_all() {
    for (Index block = 0; block < nodes.blocks; ++block) offer<Euclidean, Gaps>(block);
  }
};

template <class T>
void rank_tile(const Call& call, Index first, Shortlist<T>& list, Ranking<T>& ranking) {
  const Index D = call.dim, ranks = call.ranks, count = least(kTilePoints, call.batch - first);
  const T* const rows = (const T*)call.x + first * D;
  Index* const out = (Index*)call.out + first * ranks;
  const bool listed = call.euclidean && list.nodes.moderate && list.nodes.blocks > 2 * ranks;
  if (listed) list.draw_up(rows, count);
  for (Index n = 0; n < count; ++n) {
    if (listed && list.square(n) < kLargestSquare) {
      ranking.start(rows + n * D, out + n * ranks);
      for (Index rank = 0; rank < ranks; ++rank) ranking.template offer<true, false>(list.block(n, rank));
      if (ranking.last() < list.bound(n)) continue;
    }
    ranking.start(rows + n * D, out + n * ranks);
    if (call.euclidean)
      call.gaps ? ranking.template offer_all<true, true>() : ranking.template offer_all<true, false>();
    else
      call.gaps ? ranking.template offer_all<false, true>() : ranking.template offer_all<false, false>();
  }
}

// `x` (batch, dim) and `c` (parents, dim) hold T, and `out` (batch, ranks) holds Index.
template <class T>
Index nearest(const Call& call) {
  const Index tiles = ceil_div(call.batch, kTilePoints);
  const Index workers =
      least(tiles, useful_threads(call, double(call.batch) * call.parents * (call.dim + 4)));
  const Index tasks = least(tiles, 32 * workers);
  Arena shared(call.workspace), counter(nullptr);
  Nodes<T> nodes(call, shared);
  Shortlist<T>(nodes, call.ranks, counter), Ranking<T>(nodes, call.ranks, counter);
  if (call.workspace) {
    nodes.load((const T*)call.c);
    run(call, workers, tasks, [&](Index task, Index worker) {
      Arena own(call.workspace, shared.used() + worker * counter.used());
      Shortlist<T> list(nodes, call.ranks, own);
      Ranking<T> ranking(nodes, call.ranks, own);
      const Range range = share_of(tiles, task, tasks);
      for (Index tile = range.begin; tile < range.end; ++tile)
        rank_tile(call, tile * kTilePoints, list, ranking);
    });
  }
  return shared.needed() + workers * counter.used();
}
