// A sweep along the innermost axis. Neighbouring threads share one chunk of one row, then merge in a tree.

FUNCTION Tally tally_chunk(const Plan *p, GLOBAL const u8 *src, i64 start, int length, int lane, int lanes) {
    Tally tally = empty_tally(p);
    int size = SIZE(SRC_TYPE), stride = lanes * VECTOR;
    i64 step = VECTOR > 1 ? 1 : p->stride;
    // Whatever the row's alignment, only its two ends are read element by element.
    int head = min((int)(-start & (VECTOR - 1)), length), tail = length - ((length - head) & (VECTOR - 1));
    src += start * size;
    UNROLL_NEVER for (int at = lane; at < head; at += lanes) take(p, &tally, load_element(src, at, SRC_TYPE), at);
    for (int first = head + lane * VECTOR; first < tail; first += BATCH * stride) {
        uint4 in[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) {
            int at = first + n * stride;
            in[n] = at < tail ? load(src + at * step * size, VECTOR * size) : NO_BYTES;
        }
        UNROLL for (int n = 0; n < BATCH; n++) {
            int at = first + n * stride;
            if (at >= tail) break;
            UNROLL for (int k = 0; k < VECTOR; k++) take(p, &tally, element(in[n], k, SRC_TYPE), at + k);
        }
    }
    UNROLL_NEVER for (int at = tail + lane; at < length; at += lanes) take(p, &tally, load_element(src, at, SRC_TYPE), at);
    return tally;
}

KERNEL void row_reduce(PARAMETERS) {
    SHARED u64 passed[6][THREADS];
    const Plan *p = &plan;
    u32 lanes = 1u << p->lane_bits, lane = THREAD & (lanes - 1), item = (BLOCK * THREADS + THREAD) >> p->lane_bits;
    Place at = locate(p, item);  // the innermost loop counts chunks
    i64 first = at.inner * p->chunk_length;
    int length = at.beyond ? 0 : (int)min(p->length - first, p->chunk_length);
    State state = state_of(p, tally_chunk(p, src_buffer + src_start, at.src, length, lane, lanes), first, 1);
    for (u32 gap = lanes / 2; gap; gap /= 2) {
        if (gap <= lane && lane < 2 * gap) EACH_FIELD(n) passed[n][THREAD] = state.field[n];
        BARRIER;
        if (lane < gap) {
            State other = state;
            EACH_FIELD(n) other.field[n] = passed[n][THREAD + gap];
            state = merged(p, state, other);
        }
    }
    if (lane == 0 && !at.beyond) store_state(p, dst_buffer + dst_start, at.inner, at.dst, state);
}
