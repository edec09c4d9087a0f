// What translated kernels are built on: a GPU's numbers, its checks of addresses, and the loops over its threads.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "launch.h"

#define INLINE static inline __attribute__((always_inline))

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;

enum { ILLEGAL_ADDRESS = 700, ILLEGAL_INSTRUCTION = 715, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 };

// ---- Floating point. Below 64 bits, a GPU's arithmetic gives one NaN, whatever went in.

#define REINTERPRET(From, To, value) ((union { From from; To to; }){value}.to)

INLINE float as_f16(u64 bits) { return REINTERPRET(u16, _Float16, bits); }
INLINE float as_f32(u64 bits) { return REINTERPRET(u32, float, bits); }
INLINE float as_bf16(u64 bits) { return as_f32(bits << 16); }
INLINE double as_f64(u64 bits) { return REINTERPRET(u64, double, bits); }

INLINE u64 exact_f32_bits(float x) { return REINTERPRET(float, u32, x); }
INLINE u64 f16_bits(double x) { return x != x ? 0x7fff : REINTERPRET(_Float16, u16, x); }
INLINE u64 f32_bits(float x) { return x != x ? 0x7fffffff : exact_f32_bits(x); }
INLINE u64 f64_bits(double x) { return REINTERPRET(double, u64, x); }

INLINE u64 bf16_bits(float x) {
    u32 bits = exact_f32_bits(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest, ties to even
}

INLINE float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

INLINE u64 saturate_signed(double x, int width, u64 for_nan) {
    u64 limit = 1ull << (width - 1);
    return x != x ? for_nan : x >= (double)limit ? limit - 1 : x <= -(double)limit ? -limit : (u64)(s64)x;
}

INLINE u64 saturate_unsigned(double x, int width, u64 for_nan) {
    return x != x ? for_nan : x >= 2.0 * (1ull << (width - 1)) ? ~0ull : x <= 0 ? 0 : (u64)x;
}

// ---- Bits

INLINE u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

INLINE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        u32 selector = selectors >> 4 * i;
        u8 byte = ((u64)high << 32 | low) >> 8 * (selector & 7);
        if (selector & 8) byte = (s8)byte >> 7;
        result |= (u32)byte << 8 * i;
    }
    return result;
}

INLINE u64 extract_bits(u64 value, u8 start, u8 length, int width, int is_signed) {
    if (!length) return 0;
    int top = start + length > width ? width - 1 : start + length - 1;
    u64 sign = is_signed && (value >> top & 1) ? ~0ull : 0;
    if (start >= width) return sign;
    u64 mask = low_bits(top - start + 1);
    return (value >> start & mask) | (sign & ~mask);
}

INLINE u64 insert_bits(u64 field, u64 into, u8 start, u8 length, int width) {
    if (start >= width) return into;
    u64 mask = low_bits(length) << start;
    return (into & ~mask) | (field << start & mask);
}

// ---- Addresses

typedef struct {
    u32 block[3], thread[3];
    u8 *shared;
} Place;

INLINE u64 aligned(const Launch *launch, u64 address, u32 size) {
    if (__builtin_expect(address % size, 0)) {
        launch->fault(MISALIGNED_ADDRESS, "a kernel used a misaligned address");
        __builtin_unreachable();
    }
    return address;
}

INLINE u8 *in_shared(const Launch *launch, const Place *place, u32 offset, u32 size) {
    if (__builtin_expect((u64)offset + size > launch->shared_bytes, 0)) {
        launch->fault(ILLEGAL_ADDRESS, "a kernel went beyond its shared memory");
        __builtin_unreachable();
    }
    return place->shared + offset;
}

// ---- Threads. A kernel's `step` starts or resumes one, and returns the number of the barrier that stopped it.

enum { FINISHED = 0, MOST_THREADS = 1024 };

INLINE u64 volume(const unsigned *size) { return (u64)size[0] * size[1] * size[2]; }

INLINE void locate(const Launch *launch, u64 turn, const unsigned *size, u32 *position) {
    u64 index = launch->backwards ? volume(size) - 1 - turn : turn;
    int is_flat = size[1] == 1 && size[2] == 1;
    position[0] = is_flat ? index : index % size[0];
    position[1] = is_flat ? 0 : index / size[0] % size[1];
    position[2] = is_flat ? 0 : index / size[0] / size[1];
}

// Shared memory starts soiled, as it may on a GPU.
#define FOR_EACH_BLOCK(launch, place)                                                 \
    u8 shared[launch->shared_bytes + 1] __attribute__((aligned(16)));                 \
    Place place = {.shared = shared};                                                 \
    for (u64 block = 0; block < volume(launch->grid) &&                               \
                        (locate(launch, block, launch->grid, place.block), memset(shared, 0xCD, sizeof shared)); \
         block++)

// With no barrier, a thread's registers last no longer than its turn, so the compiler can keep them in its own.
#define RUN_WITHOUT_BARRIERS(launch, step, Thread)                   \
    FOR_EACH_BLOCK(launch, place) {                                  \
        for (u32 turn = 0; turn < volume(launch->block); turn++) {   \
            Thread thread;                                           \
            locate(launch, turn, launch->block, place.thread);       \
            step(launch, &place, &thread, 0);                        \
        }                                                            \
    }

#define RUN_WITH_BARRIERS(launch, step, Thread)                                                    \
    Thread *threads = malloc(volume(launch->block) * sizeof(Thread));                              \
    FOR_EACH_BLOCK(launch, place) {                                                                \
        char finished[MOST_THREADS] = {0};                                                         \
        int barrier = 0;                                                                           \
        do {                                                                                       \
            int next = FINISHED;                                                                   \
            for (u32 turn = 0; turn < volume(launch->block); turn++) {                             \
                if (finished[turn]) continue;                                                      \
                locate(launch, turn, launch->block, place.thread);                                 \
                int reached = step(launch, &place, threads + turn, barrier);                       \
                finished[turn] = reached == FINISHED;                                              \
                if (reached && next && reached != next)                                            \
                    launch->fault(ILLEGAL_INSTRUCTION, "a block's threads met different barriers"); \
                if (reached) next = reached;                                                       \
            }                                                                                      \
            barrier = next;                                                                        \
        } while (barrier != FINISHED);                                                             \
    }                                                                                              \
    free(threads)
