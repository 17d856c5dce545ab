// Cutting a call into tasks, giving each its memory, and running them on torch's threads.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "simd.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif
#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

// Hands out aligned pieces of the caller's workspace. Without one, it only counts.
class Arena {
 public:
  explicit Arena(float* workspace, Index used = 0) : used_(used) {
    const auto address = reinterpret_cast<std::uintptr_t>(workspace);
    base_ = workspace ? workspace + (-address % (4 * kLine)) / 4 : nullptr;
  }

  template <class T>
  T* take(Index count) {
    const Index floats = count * Index(sizeof(T) / 4), start = used_;
    // A spare line keeps pieces of equal size out of each other's cache sets, and lets a sanitizer see
    // a write from one piece into the next.
    used_ += (ceil_div(floats, kLine) + 1) * kLine;
    if (!base_) return nullptr;
#if defined(__SANITIZE_ADDRESS__)
    ASAN_POISON_MEMORY_REGION(base_ + start + floats, 4 * (used_ - start - floats));
#endif
    return reinterpret_cast<T*>(base_ + start);
  }

  // Let the floats from `begin` to `end` of a workspace be handed out again, in other pieces.
  static void reuse([[maybe_unused]] float* workspace, [[maybe_unused]] Index begin,
                    [[maybe_unused]] Index end) {
#if defined(__SANITIZE_ADDRESS__)
    ASAN_UNPOISON_MEMORY_REGION(Arena(workspace).base_ + begin, 4 * (end - begin));
#endif
  }

  Index used() const { return used_; }
  Index needed() const { return used_ + kLine; }

 private:
  static constexpr Index kLine = 16;
  float* base_;
  Index used_;
};

// Call body(task, worker) for each of `tasks`, on `count` workers. Who takes which task changes no result.
template <class Body>
void run(const Call& call, Index count, Index tasks, Body body) {
  struct Queue {
    Body& body;
    Index workers, tasks;
    std::atomic<Index> next_worker, next_task;
  } queue{body, count, tasks, {0}, {0}};
  const auto drain = [](void* data) {
    Queue& shared = *static_cast<Queue*>(data);
    const Index worker = shared.next_worker++;
    if (worker >= shared.workers) return;
    for (Index task; (task = shared.next_task++) < shared.tasks;) shared.body(task, worker);
  };
  if (count <= 1) return drain(&queue);
  // Always the whole team: OpenMP would stop the threads that a smaller one leaves out.
  if (call.fork) return call.fork(drain, &queue, unsigned(call.threads), 0);

  std::unique_ptr<std::thread[]> helpers;
  Index started = 0;
  try {
    helpers.reset(new std::thread[count - 1]);
    for (; started < count - 1; ++started) helpers[started] = std::thread(drain, &queue);
  } catch (const std::exception&) {  // the threads that did start take all the tasks
  }
  drain(&queue);
  while (started > 0) helpers[--started].join();
}

struct Range {
  Index begin, end;
};

INLINE Range share_of(Index count, Index part, Index parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

// Waking a thread pays only for some tens of thousands of vector operations.
INLINE Index useful_threads(const Call& call, double operations) {
  const double useful = operations / kLanes / 2e4;
  return useful >= double(call.threads) ? call.threads : most(1, Index(useful));
}

// Tasks take a share of the children and, where those are too few to go round, of the samples.
struct Grid {
  Index vectors, across = 1, down = 1, workers;

  Grid(const Call& call, double operations) : vectors(ceil_div(call.children, kLanes)) {
    const Index threads = useful_threads(call, operations), packing = 8;  // in samples' worth of work
    const auto cost = [&](Index a, Index d) {
      return ceil_div(vectors, a) * (ceil_div(call.batch, d) + packing);
    };
    for (Index a = least(threads, vectors); a >= 1; --a) {
      const Index d = least(threads / a, call.batch);
      if (20 * cost(a, d) < 19 * cost(across, down)) across = a, down = d;
    }
    workers = across * down;
    // Cores are seldom equally fast. With a few tasks each, the faster ones take more.
    if (workers > 1) across *= most(1, least(2, vectors / across / 8));
  }

  Index tasks() const { return across * down; }
};

// An output to which several tasks add. Each has a copy, and the copies are added in a fixed order.
class Summed {
 public:
  Summed(Arena& arena, float* out, Index size, Index copies)
      : out_(size ? out : nullptr),
        size_(size),
        copies_(copies),
        spare_(arena.take<float>(size * (copies - 1))) {}

  float* copy(Index index) const { return !out_ || index == 0 ? out_ : spare_ + (index - 1) * size_; }

  void finish(const Call& call) const {
    const Index parts = copies_ > 1 ? useful_threads(call, 4.0 * size_ * copies_) : 0;
    if (parts == 0 || size_ == 0) return;
    run(call, parts, parts, [&](Index part, Index) {
      const Range range = share_of(size_, part, parts);
      for (Index index = 1; index < copies_; ++index)
        for (Index at = range.begin; at < range.end; ++at) out_[at] += spare_[(index - 1) * size_ + at];
    });
  }

 private:
  float* out_;
  Index size_, copies_;
  float* spare_;
};

// A large array is fresh from the system, and faulting it in 4 KB at a time takes longer than filling it.
inline void ask_for_large_pages([[maybe_unused]] float* out, [[maybe_unused]] Index count) {
#if defined(MADV_HUGEPAGE)
  const Index page = 2 << 20, skipped = -reinterpret_cast<std::uintptr_t>(out) % page;
  if (out && 4 * count >= 2 * page)
    madvise((char*)out + skipped, (4 * count - skipped) / page * page, MADV_HUGEPAGE);
#endif
}

INLINE void clear_rows(float* out, Range rows, Index width) {
  if (out) std::memset(out + rows.begin * width, 0, 4 * (rows.end - rows.begin) * width);
}
