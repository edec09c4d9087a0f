// A pass across the innermost axis, whose elements are the columns. Chunk c takes rows c, c + chunks, ...,
// and a thread keeps an accumulator for each of VECTOR neighbouring cells among the first row of every chunk.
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
    Accumulator accs[VECTOR];
#else
    Accumulator accs[16];
#endif
    UNROLL for (int k = 0; k < VECTOR; k++) accs[k] = empty_accumulator(p);
    int row = 0, rows = (int)p->full_rounds;
    for (; BATCH > 1 && row + BATCH <= rows; row += BATCH, src += BATCH * leap) {
        uint4 in[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) in[n] = load(src + n * leap, bytes);
        UNROLL for (int n = 0; n < BATCH; n++)
            UNROLL for (int k = 0; k < VECTOR; k++)
                take(p, &accs[k], element(in[n], k, SRC_TYPE), row + n);
    }
    // After the full rounds, the rows that are left reach only the first `last_cells` cells.
    UNROLL_NEVER for (; row < rows + (cell < p->last_cells); row++, src += leap) {
        uint4 in = load(src, bytes);
        int cells = row < rows ? VECTOR : (int)(p->last_cells - cell);
        UNROLL for (int k = 0; k < VECTOR; k++)
            if (k < cells) take(p, &accs[k], element(in, k, SRC_TYPE), row);
    }
    u32 chunk = cell / pitch, column = cell % pitch;
    UNROLL for (int k = 0; k < VECTOR; k++) {
        State state = state_of(p, accs[k], chunk, p->chunks);
        if (column < p->columns) store_state(p, dst_buffer + dst_start, chunk * p->outputs + at.dst + column, state);
        if (++column == pitch) column = 0, chunk++;
    }
}
