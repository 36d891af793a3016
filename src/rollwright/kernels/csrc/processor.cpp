// Which builds this processor can run. Python asks the baseline build, which runs on any.
#include "vectors.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

// 0 for the baseline, 1 for AVX2, 2 for AVX-512.
RW_EXPORT int rw_widest_target() {
#if defined(__x86_64__)
  unsigned a, b, c, d, saved;
  auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_FMA | bit_OSXSAVE | bit_AVX)) return 0;
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the system preserves
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2) || !has(saved, 0x6)) return 0;
  return has(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512VL | bit_AVX512BW) && has(saved, 0xe6) ? 2 : 1;
#else
  return 0;
#endif
}
