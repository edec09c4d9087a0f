// Each of these has a twin in twins.cl.

#define ID(axis) (blockIdx.axis * (long long)blockDim.axis + threadIdx.axis)

extern "C" __global__ void saxpy(const float *__restrict__ x, float *y, float a, long long n) {
  long long i = ID(x);
  if (i < n) y[i] += a * x[i];
}

extern "C" __global__ void stencil(const float *in, float *out, int height, int width) {
  extern __shared__ float tile[];
  int w = blockDim.x + 2, h = blockDim.y + 2;
  int left = blockIdx.x * (w - 2) - 1, top = blockIdx.y * (h - 2) - 1;
  for (int k = threadIdx.y * (w - 2) + threadIdx.x; k < w * h; k += (w - 2) * (h - 2)) {
    int x = left + k % w, y = top + k / w;
    tile[k] = x >= 0 && x < width && y >= 0 && y < height ? in[y * width + x] : 0;
  }
  __syncthreads();
  int x = ID(x), y = ID(y), k = (y - top) * w + x - left;
  if (x < width && y < height) out[y * width + x] = tile[k - 1] + tile[k + 1] + tile[k - w] + tile[k + w] - 4 * tile[k];
}

__global__ void ids(int *out, int height, int width) {
  int x = ID(x), y = ID(y), z = ID(z);
  out[(z * height + y) * width + x] = 1000 * blockDim.x + 100 * z + 10 * y + x;
}

__global__ void total(const float *const *parts, int count, float *sum) {
  for (int k = 0; k < count; k++) sum[ID(x)] += parts[k][ID(x)];
}

__global__ void bump_each(float **parts) { parts[ID(y)][ID(x)] += 1 + ID(y); }

__global__ void scalars(double *out, signed char a, unsigned char b, short c, unsigned d, long long e,
                        unsigned long long f, float g, double h, float2 z) {
  double all[] = {double(a), double(b), double(c), double(d), double(e), double(f), g, h, z.x, z.y};
  for (int k = 0; k < 10; k++) out[k] = all[k];
}

__global__ void poke(float *target, float *also, long long at) {
  also[0] = -1;
  target[at] = -1;
}

__global__ void peek(const float *source, float *out, long long at) { out[ID(x)] = source[at + ID(x)]; }

__global__ void mark(unsigned char *flags) { flags[ID(x)] = 64 * ID(x); }

__global__ void spin(volatile float *y) {
  for (;;) y[0] = -1;
}

__global__ void await_gate(const volatile float *gate, float *y) {
  while (gate[0] == 0) {}
  y[0] += gate[0];
}
