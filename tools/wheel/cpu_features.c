/* The table that __builtin_cpu_supports reads. GCC's runtime library fills it, but Zig's leaves it
 * empty, and the pool would then never choose its AVX2 or AVX-512 loop. GCC and Clang agree on the
 * layout. Only the features that src_c asks about are filled in. */
#if defined(__x86_64__)
#include <cpuid.h>

enum { FEATURE_AVX2 = 1 << 10, FEATURE_AVX512F = 1 << 15 };
/* A feature is usable only if the kernel saves its registers, which these bits of XCR0 tell. */
enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };

__attribute__((visibility("hidden"))) struct {
    unsigned vendor, type, subtype, features;
} __cpu_model;

__attribute__((constructor)) static void detect_features(void) {
    unsigned eax, ebx, ecx, edx, saved;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_OSXSAVE) ||
        !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx))
        return;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
    if ((ebx & bit_AVX2) && (saved & SAVES_YMM) == SAVES_YMM)
        __cpu_model.features |= FEATURE_AVX2;
    if ((ebx & bit_AVX512F) && (saved & SAVES_ZMM) == SAVES_ZMM)
        __cpu_model.features |= FEATURE_AVX512F;
}
#endif
