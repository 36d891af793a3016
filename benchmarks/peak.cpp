// Prints the floating-point operations a second of a loop of fused multiply-adds on N threads.
// limits.py compiles it for the machine that it runs on.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#else
constexpr int kLanes = 4, kChains = 24;
#endif
constexpr long kRounds = 20'000'000;

using Vector = float __attribute__((vector_size(4 * kLanes)));

// The chains are independent, so that none waits for another's latency, and they fit in registers.
static void multiply_and_add() {
  volatile float unknown = 0.5f;  // keeps the compiler from working the result out
  const Vector factor = Vector{} + unknown, term = Vector{} + unknown;
  Vector chains[kChains];
  for (Vector& chain : chains) chain = Vector{} + unknown;
  for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
    for (Vector& chain : chains) chain = chain * factor + term;
  }
  Vector total{};
  for (const Vector& chain : chains) total += chain;
  for (int lane = 0; lane < kLanes; ++lane) unknown = total[lane];
}

int main(int, char** arguments) {
  std::vector<std::thread> threads(std::atoi(arguments[1]));
  const auto began = std::chrono::steady_clock::now();
  for (auto& thread : threads) thread = std::thread(multiply_and_add);
  for (auto& thread : threads) thread.join();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
  std::printf("%g\n", 2.0 * kLanes * kChains * kRounds * threads.size() / seconds.count());
}
