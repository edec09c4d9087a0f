// The second stage of a reduction: folds `src_chunks` states of each output into `chunks`, in a fixed order.

KERNEL void merge_states(PARAMETERS) {
    const Plan *p = &plan;
    Place at = locate(p, BLOCK * THREADS + THREAD);
    if (at.beyond >= p->chunks) return;
    GLOBAL const u64 *src = (GLOBAL const u64 *)(src_buffer + src_start) + at.inner;
    State state = {{0, 0, 0, 0, 0, 0}}, other = state;
    for (i64 chunk = at.beyond; chunk < p->src_chunks; chunk += p->chunks) {
        EACH_FIELD(n) other.field[n] = src[(n * p->src_chunks + chunk) * p->outputs];
        if (chunk == at.beyond) state = other;
        else state = merged(p, state, other);
    }
    store_state(p, dst_buffer + dst_start, at.beyond, at.inner, state);
}
