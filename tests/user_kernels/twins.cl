// Each of these has a twin in twins.cu.

kernel void saxpy(global const float *x, global float *y, float a, long n) {
  long i = get_global_id(0);
  if (i < n) y[i] += a * x[i];
}

// The five-point Laplacian, with zeros beyond the edges. Each group loads its tile and a halo.
kernel void stencil(global const float *in, global float *out, int height, int width, local float *tile) {
  int w = get_local_size(0) + 2, h = get_local_size(1) + 2;
  int left = get_group_id(0) * (w - 2) - 1, top = get_group_id(1) * (h - 2) - 1;
  for (int k = get_local_id(1) * (w - 2) + get_local_id(0); k < w * h; k += (w - 2) * (h - 2)) {
    int x = left + k % w, y = top + k / w;
    tile[k] = x >= 0 && x < width && y >= 0 && y < height ? in[y * width + x] : 0;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  int x = get_global_id(0), y = get_global_id(1), k = (y - top) * w + x - left;
  if (x < width && y < height) out[y * width + x] = tile[k - 1] + tile[k + 1] + tile[k - w] + tile[k + w] - 4 * tile[k];
}

// Each work item writes its ids, in decimal digits, and its group's width.
kernel void ids(global int *out, int height, int width) {
  int x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
  out[(z * height + y) * width + x] = 1000 * get_local_size(0) + 100 * z + 10 * y + x;
}

kernel void total(global const float *global const *parts, int count, global float *sum) {
  for (int k = 0; k < count; k++) sum[get_global_id(0)] += parts[k][get_global_id(0)];
}

kernel void bump_each(global float *global *parts) { parts[get_global_id(1)][get_global_id(0)] += 1 + get_global_id(1); }

kernel void scalars(global double *out, char a, uchar b, short c, uint d, long e, ulong f, float g, double h, float2 z) {
  double all[] = {a, b, c, d, e, f, g, h, z.x, z.y};
  for (int k = 0; k < 10; k++) out[k] = all[k];
}

kernel void poke(global float *target, global float *also, long at) {
  also[0] = -1;
  target[at] = -1;
}

kernel void peek(global const float *source, global float *out, long at) { out[get_global_id(0)] = source[at + get_global_id(0)]; }

kernel void mark(global uchar *flags) { flags[get_global_id(0)] = 64 * get_global_id(0); }

kernel void spin(global volatile float *y) {
  for (;;) y[0] = -1;
}

// Runs until somebody writes to the gate, which must be a live tensor that is lent as it is.
kernel void await_gate(global const volatile float *gate, global float *y) {
  while (gate[0] == 0) {}
  y[0] += gate[0];
}
