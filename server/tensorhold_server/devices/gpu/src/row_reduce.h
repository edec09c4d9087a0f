// A pass along the innermost axis. Neighbouring threads share one chunk of one row, then merge in a tree.

FUNCTION void take_vector(const Plan *p, Accumulator *acc, uint4 in, int position) {
    UNROLL for (int k = 0; k < VECTOR; k++) take(p, acc, element(in, k, SRC_TYPE), position + k);
}

FUNCTION Accumulator accumulate_chunk(const Plan *p, GLOBAL const u8 *src, i64 start, int length, int lane, int lanes) {
    Accumulator acc = empty_accumulator(p);
    int bytes = VECTOR * SIZE(SRC_TYPE), stride = lanes * VECTOR;
    i64 step = (VECTOR > 1 ? 1 : p->stride) * SIZE(SRC_TYPE);
    // Whatever the row's alignment, only its two ends are read element by element.
    int head = min((int)(-start & (VECTOR - 1)), length), tail = length - ((length - head) & (VECTOR - 1));
    src += start * SIZE(SRC_TYPE);
    UNROLL_NEVER for (int at = lane; at < head; at += lanes)
        take(p, &acc, load_element(src, at, SRC_TYPE), at);
    int first = head + lane * VECTOR;
    for (; BATCH > 1 && first + (BATCH - 1) * stride < tail; first += BATCH * stride) {
        uint4 in[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) in[n] = load(src + (first + n * stride) * step, bytes);
        UNROLL for (int n = 0; n < BATCH; n++) take_vector(p, &acc, in[n], first + n * stride);
    }
    UNROLL_NEVER for (; first < tail; first += stride)
        take_vector(p, &acc, load(src + first * step, bytes), first);
    UNROLL_NEVER for (int at = tail + lane; at < length; at += lanes)
        take(p, &acc, load_element(src, at, SRC_TYPE), at);
    return acc;
}

FUNCTION void put_state(const Plan *p, LOCAL u64 *slot, State state) {
    EACH_FIELD(n) slot[n * THREADS] = state.field[n];
}

FUNCTION State state_at(const Plan *p, LOCAL const u64 *slot) {
    State state = {{0, 0, 0, 0, 0, 0}};
    EACH_FIELD(n) state.field[n] = slot[n * THREADS];
    return state;
}

KERNEL void row_reduce(PARAMETERS) {
    SHARED u64 shared[6 * THREADS];
    const Plan *p = &plan;
    u32 lanes = 1u << p->lane_bits, lane = THREAD & (lanes - 1);
    u32 item = (BLOCK * THREADS + THREAD) >> p->lane_bits;
    Place at = locate(p, item);  // the innermost loop counts chunks
    i64 first = at.inner * p->chunk_length;
    int length = at.beyond ? 0 : (int)min(p->length - first, p->chunk_length);
    State state = state_of(p, accumulate_chunk(p, src_buffer + src_start, at.src, length, lane, lanes), first, 1);
    put_state(p, shared + THREAD, state);
    UNROLL_NEVER for (u32 gap = lanes / 2; gap; gap /= 2) {
        BARRIER;
        LOCAL u64 *mine = shared + THREAD;
        if (lane < gap) put_state(p, mine, merged(p, state_at(p, mine), state_at(p, mine + gap)));
    }
    if (lane || at.beyond) return;
    store_state(p, dst_buffer + dst_start, at.dst, state_at(p, shared + THREAD));
}
