// Runs one function on several threads.
#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace dtype_bridge {

// Scales may be subnormal, and `torch.set_flush_denormal(True)` would make them zero. This turns
// flushing off on the current thread for as long as it lives.
class KeepSubnormals {
 public:
  KeepSubnormals() { set(before_ & ~kFlush); }
  ~KeepSubnormals() { set(before_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // MXCSR's flush-to-zero and denormals-are-zero.
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR's flush-to-zero.
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
#endif
  const uint64_t before_ = get();
};

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
inline bool forked = false;
inline const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// torch's OpenMP threads spin for a while after each operator, and would take the cores from any
// that we started. So we borrow them where we can, by name, which needs no linking.
// `team` is how many torch has. OpenMP would end those that a smaller team left out, so all are
// woken, and any past `count` return at once.
template <class Work>
void on_threads(int count, int team, Work work) {
  if (count <= 1) return work();
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (parallel && !forked) {
    std::atomic<int> arrived{0};
    auto member = [&] {
      if (arrived++ < count) work();
    };
    return parallel([](void* p) { (*static_cast<decltype(member)*>(p))(); }, &member, team, 0);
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
