// The kernels' dialect, in CUDA C. Compile with --fmad=false and --ftz=false.

#pragma nv_diag_suppress 177  // no kernel uses every function

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// Left to aim at full occupancy, the assembler spills registers and spaces out the loads.
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 2)
#define FUNCTION static __device__ __forceinline__
#if __CUDA_ARCH__ >= 700
#define BY_VALUE const __grid_constant__
#else
#define BY_VALUE const  // older GPUs may copy the parameters for each thread
#endif
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define BARRIER __syncthreads()
#define THREAD threadIdx.x
#define BLOCK blockIdx.x

#define UINT4 make_uint4
#define byte_of(word, n) __byte_perm(word, 0, 0x4440 + (n))
#define mul_hi __umulhi
#define divide_floats __fdiv_rn
#define as_float(bits) __uint_as_float(bits)
#define as_uint(value) __float_as_uint(value)
#define as_double(bits) __longlong_as_double(bits)
#define as_ulong(value) ((u64)__double_as_longlong(value))

FUNCTION float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

FUNCTION u16 to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
