// The library's C interface, and the test of what this processor can run.
#include "pass.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

#include <cstddef>
#include <cstring>
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

struct Registers {
    uint32_t eax, ebx, ecx, edx;
};

Registers cpuid(int leaf, int subleaf) {
    Registers r{};
#ifdef _MSC_VER
    __cpuid(reinterpret_cast<int*>(&r), 0);
    if (r.eax < uint32_t(leaf)) return {};
    __cpuidex(reinterpret_cast<int*>(&r), leaf, subleaf);
#else
    __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
#endif
    return r;
}

// The register sets that the operating system saves when it switches threads.
uint32_t saved_state() {
#if defined(_MSC_VER) && !defined(__clang__)
    return uint32_t(_xgetbv(0));
#else
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

template <class... Bits>
bool has(uint32_t word, Bits... bits) {
    return ((word >> bits & 1) && ...);
}

bool tiles_allowed() {
#ifdef __linux__
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return true;
#endif
}

}  // namespace

// Whether the processor has `isa` and the operating system lets this process use it. Each includes those before it.
EXPORT bool lightx2v_supports(Isa isa) {
    if (isa > kAvx2 && !lightx2v_supports(Isa(isa - 1))) return false;
    const Registers extended = cpuid(7, 0);
    switch (isa) {
        case kAvx2:  // FMA, XGETBV, AVX, F16C; AVX2; XMM and YMM state
            return has(cpuid(1, 0).ecx, 12, 27, 28, 29) && has(extended.ebx, 5) && has(saved_state(), 1, 2);
        case kAvx512:  // F, DQ, BW, VL; mask and ZMM state
            return has(extended.ebx, 16, 17, 30, 31) && has(saved_state(), 5, 6, 7);
        case kAvx512Bf16:  // VNNI; BF16
            return has(extended.ecx, 11) && has(cpuid(7, 1).eax, 5);
        case kAmx:  // BF16, TILE, INT8; tile state
#ifdef SOFTWARE_TILES
            return true;
#endif
            return has(extended.edx, 22, 24, 25) && has(saved_state(), 17, 18) && tiles_allowed();
    }
    return false;
}

EXPORT bool lightx2v_is_intel() {
    constexpr uint32_t kGenu = 0x756e6547;  // The start of "GenuineIntel".
    return cpuid(0, 0).ebx == kGenu;
}

// Passes the `Call` at `packed`, which need not be aligned, to the kernel for `isa`.
EXPORT int64_t lightx2v_attend(Isa isa, const void* packed, char* workspace) {
    static constexpr int64_t (*kKernels[])(const Call&) = {attend_avx2, attend_avx512, attend_avx512_bf16, attend_amx};
    Call call;
    std::memcpy(&call, packed, offsetof(Call, workspace));
    call.workspace = workspace;
    return kKernels[isa](call);
}

// These loops work in floats, so the later instruction sets have nothing to add.
EXPORT bool lightx2v_run_pass(Isa isa, const Pass* pass) {
    return (isa == kAvx2 ? run_pass_avx2 : run_pass_avx512)(*pass);
}
