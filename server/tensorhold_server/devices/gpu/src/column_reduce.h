// A sweep across the innermost axis, whose elements are the columns. Chunk c takes rows c, c + chunks, ...,
// and a thread keeps a tally for each of VECTOR neighbouring cells among the first row of every chunk.
// Where rows lie end to end, a vector runs across them, so that three columns are read as fast as many.

KERNEL void column_reduce(PARAMETERS) {
    const Plan *p = &plan;
    Place at = locate(p, BLOCK * THREADS + THREAD);
    if (at.beyond) return;
    u32 cell = at.inner * VECTOR, pitch = (u32)p->pitch, bytes = VECTOR * SIZE(SRC_TYPE);
    i64 start = at.src + cell / pitch * p->stride + cell % pitch * p->column_stride;
    i64 leap = p->chunks * p->stride * SIZE(SRC_TYPE);
    GLOBAL const u8 *src = src_buffer + src_start + start * SIZE(SRC_TYPE);

#if SPECIALISED
    Tally tallies[VECTOR];
#else
    Tally tallies[16];
#endif
    UNROLL for (int k = 0; k < VECTOR; k++) tallies[k] = empty_tally(p);
    int turn = 0, turns = (int)p->full_turns;
    for (; BATCH > 1 && turn + BATCH <= turns; turn += BATCH, src += BATCH * leap) {
        uint4 in[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) in[n] = load(src + n * leap, bytes);
        UNROLL for (int n = 0; n < BATCH; n++)
            UNROLL for (int k = 0; k < VECTOR; k++)
                take(p, &tallies[k], element(in[n], k, SRC_TYPE), turn + n);
    }
    // After the full turns, the rows that are left reach only the first `last_cells` cells.
    UNROLL_NEVER for (; turn < turns + (cell < p->last_cells); turn++, src += leap) {
        uint4 in = load(src, bytes);
        int cells = turn < turns ? VECTOR : (int)(p->last_cells - cell);
        UNROLL for (int k = 0; k < VECTOR; k++)
            if (k < cells) take(p, &tallies[k], element(in, k, SRC_TYPE), turn);
    }
    u32 chunk = cell / pitch, column = cell % pitch;
    UNROLL for (int k = 0; k < VECTOR; k++) {
        State state = state_of(p, tallies[k], chunk, p->chunks);
        if (column < p->columns) store_state(p, dst_buffer + dst_start, chunk * p->outputs + at.dst + column, state);
        if (++column == pitch) column = 0, chunk++;
    }
}
