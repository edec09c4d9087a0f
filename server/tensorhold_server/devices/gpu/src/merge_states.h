// Folds the states that the loops walk: thread t takes items t, t + threads, ..., which have one output.

KERNEL void merge_states(PARAMETERS) {
    const Plan *p = &plan;
    u32 first = BLOCK * THREADS + THREAD;
    if (first >= p->threads) return;
    State state = {{KIND == PROD ? cast(1, UINT8, WIDE_TYPE) : 0, 0, 0, 0, 0, 0}};  // of no elements
    for (u32 item = first; item < p->items; item += (u32)p->threads) {
        Place at = locate(p, item);
        State next = load_state(p, src_buffer + src_start, p->src_pitch, at.src);
        if (HAS_POSITION) next.field[POSITION] = next.field[POSITION] * p->tag_step + at.tag;
        if (item == first) state = next;
        else state = merged(p, state, next);
    }
    i64 output = locate(p, first).dst;
    if (RESUMES) state = merged(p, load_state(p, dst_buffer + dst_start, p->dst_pitch, output), state);
    store_state(p, dst_buffer + dst_start, output, state);
}
