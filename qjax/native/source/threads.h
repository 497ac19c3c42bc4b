// Shares numbered tasks between the calling thread and some of a pool's.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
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
  std::chrono::microseconds linger;
  const std::function<void(Tasks&)>* work;  // on the caller's stack, so gone once no task is left
  std::atomic<int64_t> taken{0}, helping{0};

  bool next(int64_t& task) { return (task = taken++) < count; }

  void help() {
    ++helping;
    if (taken < count) (*work)(*this);
    --helping;
  }
};

// Waking a thread takes as long as a small layer does. So a helper may linger for the next call's tasks,
// though XLA's own loops then lack that thread.
class Helpers {
 public:
  void call(const Pool& pool, int64_t wanted, const std::shared_ptr<Tasks>& tasks) {
    const int64_t number = post(tasks);
    for (int64_t helper = waiting_; helper < wanted; ++helper) pool.schedule([=] { serve(tasks, number); });
  }

 private:
  int64_t post(const std::shared_ptr<Tasks>& tasks) {
    std::lock_guard lock(mutex_);
    latest_ = tasks;
    return ++posted_;
  }

  void serve(std::shared_ptr<Tasks> tasks, int64_t number) {
    for (;;) {
      tasks->help();
      ++waiting_;
      const auto end = std::chrono::steady_clock::now() + tasks->linger;
      while (posted_ == number && std::chrono::steady_clock::now() < end) continue;
      --waiting_;
      if (posted_ == number) return;  // asked again, since a caller may have counted on this thread
      std::lock_guard lock(mutex_);
      tasks = latest_, number = posted_;
    }
  }

  std::mutex mutex_;
  std::shared_ptr<Tasks> latest_;
  std::atomic<int64_t> posted_{0}, waiting_{0};
};

// Each worker takes tasks until none is left. The caller is one of them and waits only for those that have
// started, so a pool that is busy, perhaps with other such calls, cannot block it.
inline void share(const Pool& pool, int64_t workers, int64_t count, const std::function<void(Tasks&)>& work,
                  std::chrono::microseconds linger = {}) {
  static Helpers& helpers = *new Helpers;  // never destroyed, since a helper may still wait at exit
  auto tasks = std::make_shared<Tasks>();
  tasks->count = count, tasks->linger = linger, tasks->work = &work;
  if (std::min(workers, count) > 1) helpers.call(pool, std::min(workers, count) - 1, tasks);
  work(*tasks);
  while (tasks->helping) std::this_thread::yield();
}

inline int64_t blocks(int64_t size, int64_t block) { return (size + block - 1) / block; }

}  // namespace qjax
