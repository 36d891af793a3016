// Works the thread pool hard, for ThreadSanitizer to watch. It prints how many sums were wrong, how
// many parts the pool's helpers ran, and how many failed allocations reached their callers.
#include "threads.h"

#include <atomic>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <thread>
#include <vector>

using rw::Index;
using namespace std::chrono_literals;

extern "C" void rw_use_threads(int count);

constexpr Index MUCH_WORK = Index{1} << 30;
std::atomic<int> wrong, helped, caught;

// Each number is written by the caller, then by whoever takes its part, and read by the caller.
void double_numbers(Index count, bool is_nested) {
  std::vector<Index> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  const auto caller = std::this_thread::get_id();
  rw::parallel(count, MUCH_WORK, [&](Index begin, Index end) {
    if (is_nested) double_numbers(3, false);
    std::this_thread::sleep_for(10us);  // lets the others in, even on one core
    for (Index index = begin; index < end; ++index) numbers[index] *= 2;
    // Relaxed, so that counting hides no race.
    helped.fetch_add(std::this_thread::get_id() != caller, std::memory_order_relaxed);
  });
  if (std::accumulate(numbers.begin(), numbers.end(), Index{0}) != count * (count - 1)) ++wrong;
}

void run_out_of_memory() {
  try {
    rw::parallel(8, MUCH_WORK, [](Index, Index end) {
      if (end == 8) throw std::bad_alloc();
    });
  } catch (const std::bad_alloc&) {
    ++caught;
  }
}

void call_often() {
  for (int round = 0; round < 200; ++round) {
    rw_use_threads(2 + round % 3);
    double_numbers(1 + round % 37, round % 5 == 0);
    if (round % 20) continue;
    run_out_of_memory();
    std::this_thread::sleep_for(2ms);  // long enough for the helpers to fall asleep
  }
}

int main() {
  call_often();
  std::thread rival(call_often);
  call_often();
  rival.join();
  std::printf("%d %d %d\n", wrong.load(), helped.load(), caught.load());
}
