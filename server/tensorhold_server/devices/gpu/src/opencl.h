// The kernels' dialect, in OpenCL C 1.2.

#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF

typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef long i64;

#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
#define FUNCTION static inline
#define BY_VALUE const
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define THREAD ((u32)get_local_id(0))
#define BLOCK ((u32)get_group_id(0))

#define UINT4 (uint4)
#define byte_of(word, n) ((word) >> 8 * (n) & 255)

// OpenCL lets a float quotient be off by 2.5 ulp, but not a double one, which has enough bits to be rounded again.
// `volatile` keeps the compiler from narrowing the division back to floats.
FUNCTION float divide_floats(float a, float b) {
    volatile double quotient = (double)a / (double)b;
    return (float)quotient;
}

FUNCTION float from_half(u16 bits) { return vload_half(0, (const half *)&bits); }

FUNCTION u16 to_half(float value) {
    u16 bits;
    vstore_half_rte(value, 0, (half *)&bits);
    return bits;
}
