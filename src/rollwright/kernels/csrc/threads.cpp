// The caller takes parts from the front of a job, and helpers take them from the back. So each
// core tends to meet the same data again, and nobody waits for a helper that has not begun.
#include "threads.h"

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace rw {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr Index LEAST_WORK = 1 << 19;  // for a thread: some 5 µs
constexpr Index LONG_WORK = 1 << 21;   // beyond which smaller parts even out unequal cores
constexpr auto WATCH = 300us;          // for the next job, before a helper sleeps
constexpr int PATIENCE = 10;           // held-up helpers waste at most a tenth of the time,
constexpr auto MEMORY = 200ms;         // over this long

struct Job {
  Callback<Index, Index> run;
  Index count, parts;
  std::fenv_t rounding{};  // XLA flushes tiny floats to zero, so helpers must too
  std::atomic<Index> done{0};
  std::atomic<bool> is_out_of_memory{false};

  void run_part(Index part) {
    try {
      run(count * part / parts, count * (part + 1) / parts);
    } catch (const std::bad_alloc&) {
      is_out_of_memory = true;
    }
    ++done;
  }
};

// Waits on this core for a moment, and then offers it to any other thread that wants it.
template <class Condition>
bool soon(Condition holds) {
  for (int tries = 0; tries < 64; ++tries) {
    if (holds()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  std::this_thread::yield();
  return false;
}

class Pool {
 public:
  std::atomic<int> threads{1};

  // False if the caller had better work alone.
  bool share(Job& job, int wanted) {
    if (is_busy_.exchange(true)) return false;
    const auto began = Clock::now();
    const bool is_shared = began >= alone_until_;
    if (is_shared) lead(job, wanted, began);
    is_busy_ = false;
    return is_shared;
  }

 private:
  void lead(Job& job, int wanted, Clock::time_point began) {
    try {
      for (; helpers_ < wanted - 1; ++helpers_) std::thread([this] { help(); }).detach();
    } catch (const std::system_error&) {
      threads = helpers_ + 1;
    }
    std::fegetenv(&job.rounding);
    job_ = &job;
    open_ = job.parts << 16;
    if (sleepers_ && helpers_ - sleepers_ < wanted - 1) {
      std::lock_guard lock(mutex_);
      alarm_.notify_all();
    }
    for (Index part; (part = claim(true)) >= 0;) job.run_part(part);
    const auto finished = Clock::now();
    while (!soon([&] { return job.done == job.parts; })) continue;
    // A helper that is this late has lost its core to another program.
    const auto now = Clock::now();
    if (const auto wait = now - finished; wait > finished - began + 200us)
      alone_until_ = std::max(alone_until_, now - MEMORY) + PATIENCE * wait;
  }

  void help() {
    for (auto idle_since = Clock::now();;) {
      if (soon([&] { return has_parts(open_); })) {
        for (Index part; (part = claim(false)) >= 0;) {
          std::fesetenv(&job_->rounding);
          job_->run_part(part);
        }
        idle_since = Clock::now();
      } else if (Clock::now() - idle_since > WATCH) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        if (!has_parts(open_)) alarm_.wait_for(lock, 1h);  // `wait` needs a newer libstdc++
        --sleepers_;
        idle_since = Clock::now();
      }
    }
  }

  static bool has_parts(Index open) { return (open & 0xffff) < open >> 16; }

  Index claim(bool from_front) {
    for (Index open = open_; has_parts(open);)
      if (open_.compare_exchange_weak(open, from_front ? open + 1 : open - (1 << 16)))
        return from_front ? open & 0xffff : (open >> 16) - 1;
    return -1;
  }

  alignas(64) std::atomic<Index> open_{0};  // the unclaimed parts: their end << 16 | their start
  Job* job_ = nullptr;                      // read only by whoever has claimed a part
  alignas(64) std::atomic<bool> is_busy_{false};
  std::atomic<int> sleepers_{0};
  int helpers_ = 0;
  Clock::time_point alone_until_;
  std::mutex mutex_;
  std::condition_variable alarm_;
};

Pool& pool = *new Pool;  // never destroyed, since its threads outlive the program's end

}  // namespace

void parallel(Index count, Index work, Callback<Index, Index> run) {
  const Index threads = std::min({Index{pool.threads}, count, work / LEAST_WORK});
  if (threads < 2) return run(0, count);
  Job job{run, count, std::min(count, threads * std::clamp<Index>(work / threads / LONG_WORK, 1, 8))};
  if (!pool.share(job, threads)) return run(0, count);
  if (job.is_out_of_memory) throw std::bad_alloc();
}

RW_EXPORT void rw_use_threads(int count) { pool.threads = std::clamp(count, 1, 256); }

}  // namespace rw
