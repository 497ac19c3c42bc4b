// Shares numbered tasks between the calling thread and some of a pool's.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

namespace qjax {

struct Pool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;

  // As many as can each have `grain` of the work.
  int64_t workers(int64_t work, int64_t grain) const { return std::clamp<int64_t>(work / grain, 1, threads); }
};

struct Tasks {
  int64_t count;
  std::atomic<int64_t> taken{0}, helping{0};

  bool next(int64_t& task) { return (task = taken++) < count; }
};

// Each worker takes tasks until none is left. The caller is one of them and waits only for those that have
// started, so a pool that is busy, perhaps with other such calls, cannot block it.
inline void share(const Pool& pool, int64_t workers, int64_t count, const std::function<void(Tasks&)>& work) {
  auto tasks = std::make_shared<Tasks>();
  tasks->count = count;
  for (int64_t helper = 1; helper < std::min(workers, count); ++helper) {
    pool.schedule([tasks, &work] {
      ++tasks->helping;
      if (tasks->taken < tasks->count) work(*tasks);
      --tasks->helping;
    });
  }
  work(*tasks);
  while (tasks->helping) std::this_thread::yield();
}

inline int64_t blocks(int64_t size, int64_t block) { return (size + block - 1) / block; }

}  // namespace qjax
