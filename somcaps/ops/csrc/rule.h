// A whole SoftRule and its gradients; somcaps/ops/reference.py defines it.
//
// Forward, each step is one pass over the votes and a move. Backward, each step but the first is one pass,
// which finds the gradient of its parents. A last pass takes all the steps together, so the children and the
// matrices are multiplied by the votes' gradient once. Each pass forms its votes again, unless the caller
// gives room to hold them and the couplings from the forward pass on.
#pragma once

#include "norms.h"
#include "pass.h"

class Rule {
 public:
  Rule(const Call& call, bool backward)
      : call(call),
        backward(backward),
        rows(call.batch * call.parents),
        plane(rows * call.dim),
        matrices(call.parents * call.dim * call.children * call.child_dim),
        grid(call, double(call.batch + 4) * double(matrices)),
        arena(call.workspace),
        each(call, arena, rows),
        sums(at(call.trail, call.steps * plane)),
        won(arena.take<float>(backward ? call.steps * plane : 0)),
        later(arena.take<float>(backward && call.steps > 1 ? (call.accumulate + !!call.grad_c) * plane : 0)) {
  }

  // Return how many floats of workspace it takes. Without one, it only counts.
  Index run() {
    if (call.workspace) {
      ask_for_large_pages(call.grad_w, matrices);
      ask_for_large_pages(call.grad_x, call.batch * call.children * call.child_dim);
    }
    backward ? go_backward() : go_forward();
    return arena.needed() + most_scratch;
  }

 private:
  const Call& call;
  const bool backward;
  const Index rows, plane, matrices;
  const Grid grid;
  Arena arena;
  const EachRows each;
  float* const sums;   // what each step's move or capsules are the norm of
  float* const won;    // the gradient of what each step has won, and before that, of the next step's parents
  float* const later;  // that of all later parents, if they accumulate; and of the moves' start
  Index most_scratch = 0;

  static float* at(float* all, Index offset) { return all ? all + offset : nullptr; }

  template <class Body>
  void on_rows(Body body) const {
    if (call.workspace) each(body);
  }

  // Make one pass. `by_parent` (B, J, D) and `tally` (B, J) are sums over the children.
  void pass(const Work& work, float* by_parent, float* tally) {
    Arena shared = arena, counter(nullptr);
    const Summed added(shared, by_parent, work.sums ? plane : 0, grid.across);
    const Summed tallies(shared, tally, work.tally ? rows : 0, grid.across);
    const Summed grad_w(shared, call.grad_w, work.last && call.grad_w ? matrices : 0, grid.down);
    const Blocking blocking(call, grid, work);
    Pass(call, work, counter, blocking);
    most_scratch = most(most_scratch, shared.used() - arena.used() + grid.workers * counter.used());
    if (!call.workspace) return;
    ask_for_large_pages(call.workspace, shared.used() + grid.workers * counter.used());
    Arena::reuse(call.workspace, arena.used(), shared.used() + grid.workers * counter.used());
    ::run(call, grid.workers, grid.tasks(), [&](Index task, Index worker) {
      const Index across = task % grid.across, down = task / grid.across;
      Arena own(call.workspace, shared.used() + worker * counter.used());
      Pass(call, work, own, blocking)
          .run(share_of(grid.vectors, across, grid.across), share_of(call.batch, down, grid.down),
               added.copy(across), tallies.copy(across), grad_w.copy(down));
    });
    added.finish(call), tallies.finish(call), grad_w.finish(call);
  }

  // The steps from `first` to `last`, as a pass takes them.
  Work steps(Index first, Index last) const {
    const Opening opening = first > 0 || call.own_parents ? kOwn : call.c ? kShared : kNoParents;
    Work work{last - first + 1, opening, at(call.trail, first * plane), at(won, first * plane)};
    work.votes = reinterpret_cast<Vec*>(call.held), work.formed = call.held && (backward || first > 0);
    if (call.held && !call.norm && !call.euclidean)
      work.shares = work.votes + (plane + first * rows) * grid.vectors;
    return work;
  }

  void go_forward() {
    const Index used = (call.dim + (steps(0, 0).shares ? call.steps : 0)) * grid.vectors * kLanes;
    const Index room = (call.dim + call.steps) * ceil_div(call.children, 16) * 16;
    if (call.workspace) clear_rows(call.held, {used, room}, rows);  // an output holds no stale memory
    if (call.c && call.workspace)
      for (Index done = 0; done < plane; done += call.own_parents ? plane : plane / call.batch)
        std::memcpy(call.trail + done, call.c, 4 * (call.own_parents ? plane : plane / call.batch));
    if (!call.c && call.workspace) std::memset(call.trail, 0, 4 * plane);
    if (call.c && call.move_norm)
      on_rows([&](const Rows& r) {
        r.read(r.v, call.trail), r.normalize(call.move_norm), r.write(call.trail, r.v);
      });
    for (Index step = 0; step < call.steps; ++step) {
      Work work = steps(step, step);
      work.sums = true, work.tally = call.euclidean;
      pass(work, at(sums, step * plane), call.mass);
      on_rows([&](const Rows& r) { step + 1 < call.steps ? move(r, step) : finish(r); });
    }
  }

  // c = normalize(start + rate * won), plus the last c if they accumulate.
  void move(const Rows& r, Index step) const {
    float *const sums = this->sums + step * plane, *const parents = call.trail + step * plane;
    r.read(r.v, sums), r.read(r.g, call.trail);
    for (Index d = 0; d < r.dim; ++d) r.v[d] = r.g[d] + float(call.rate) * r.v[d];
    r.write(sums, r.v), r.normalize(call.move_norm);
    if (call.accumulate) r.read(r.g, parents);
    for (Index d = 0; call.accumulate && d < r.dim; ++d) r.v[d] += r.g[d];
    r.write(parents + plane, r.v);
  }

  void finish(const Rows& r) const {
    r.read(r.v, sums + (call.steps - 1) * plane);
    const Vec length = r.normalize(call.capsule_norm);
    r.write(call.out, r.v);
    if (!call.euclidean) r.write_one(call.mass, length);
  }

  void go_backward() {
    const Index last = call.steps - 1, first = call.detach ? last : 0;
    on_rows([&](const Rows& r) { finish_backward(r, won + last * plane); });
    for (Index step = last; step > first; --step) {
      Work work = steps(step, step);
      work.backward = work.sums = true;
      pass(work, won + (step - 1) * plane, nullptr);
      on_rows([&](const Rows& r) { move_backward(r, step - 1); });
    }
    Work work = steps(first, last);
    work.backward = work.last = true, work.sums = call.grad_c && !call.detach;
    pass(work, call.grad_c, nullptr);
    if (call.grad_c) on_rows([&](const Rows& r) { start_backward(r); });
  }

  void finish_backward(const Rows& r, float* to) const {
    r.read(r.v, sums + (call.steps - 1) * plane);
    call.grad_out ? r.read(r.g, call.grad_out) : clear(r.g, r.dim);
    r.through(call.capsule_norm, call.grad_mass && !call.euclidean ? r.read_one(call.grad_mass) : Vec{});
    r.write(to, r.g);
  }

  // From the gradient of the next step's parents to that of what this step has won.
  void move_backward(const Rows& r, Index step) const {
    r.read(r.g, won + step * plane), r.read(r.v, sums + step * plane);
    if (call.accumulate) r.write(later, r.g, step + 2 < call.steps), r.read(r.g, later);
    r.through(call.move_norm);
    if (call.grad_c) r.write(anchored(), r.g, step + 2 < call.steps);
    for (Index d = 0; d < r.dim; ++d) r.g[d] *= float(call.rate);
    r.write(won + step * plane, r.g);
  }

  // The start is the first step's parents, and is in every move.
  void start_backward(const Rows& r) const {
    if (call.detach) return clear(r.g, r.dim), r.write(call.grad_c, r.g);
    if (call.steps > 1) r.read(r.g, anchored()), r.write(call.grad_c, r.g, true);
    if (call.steps > 1 && call.accumulate) r.read(r.g, later), r.write(call.grad_c, r.g, true);
  }

  float* anchored() const { return later + call.accumulate * plane; }
};
