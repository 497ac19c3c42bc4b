// Which vector paths the processor that runs this has, as bits in the order of `PATHS` in library.py.
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

extern "C" __attribute__((visibility("default"))) int qjax_paths() {
#if defined(__x86_64__)
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  const bool avx2 = __builtin_cpu_supports("avx2"), avx_vnni = avx2 && features >> 4 & 1;
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return (avx512 && __builtin_cpu_supports("avx512vnni")) | avx_vnni << 1 | avx512 << 2 | avx2 << 3;
#elif defined(__aarch64__) && defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) ? 1 << 4 : 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  return 1 << 4;
#else
  return 0;
#endif
}
