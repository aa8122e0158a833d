// Runs one function on several threads.
#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <system_error>
#include <thread>
#include <vector>

namespace dtype_bridge {

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
inline bool forked = false;
inline const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// torch's OpenMP threads spin for a while after each operator, and would take the cores from any
// that we started. So we borrow them where we can, by name, which needs no linking.
template <class Work>
void on_threads(int count, Work work) {
  if (count <= 1) return work();
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (parallel && !forked) {
    return parallel([](void* p) { (*static_cast<Work*>(p))(); }, &work, count, 0);
  }
  std::vector<std::thread> helpers;
  helpers.reserve(count);
  try {
    while (int(helpers.size()) + 1 < count) helpers.emplace_back(work);
  } catch (const std::system_error&) {  // No more threads: those we have will do the work.
  }
  work();
  for (auto& helper : helpers) helper.join();
}

}  // namespace dtype_bridge
