// Any box. An item is VECTOR neighbours in `dst`, which come from one load if PACKED and else one by one.

FUNCTION void map_item(const Plan *p, Place at, GLOBAL const u8 *src, GLOBAL u8 *dst,
                       GLOBAL const u8 *tables) {
    u32 bytes = VECTOR * SIZE(DST_TYPE);
    dst += at.dst * SIZE(DST_TYPE);
    uint4 in = PACKED ? load(src + at.src * SIZE(SRC_TYPE), VECTOR * SIZE(SRC_TYPE)) : NO_BYTES;
    if (MODE == COPY && PACKED) {
        store(dst, bytes, in);
        return;
    }
    uint4 old = READS_DST ? load(dst, bytes) : NO_BYTES, out = NO_BYTES;
    UNROLL for (u32 k = 0; k < VECTOR; k++) {
        if (PADDED && at.inner * VECTOR + k >= p->run) continue;
        u64 bits = PACKED ? element(in, k, SRC_TYPE) : load_element(src, at.src + k * p->src_step, SRC_TYPE);
        bits = mapped(p, bits, tables, (int)at.tag + (int)k * TAG_STEP, element(old, k, DST_TYPE));
        out = with_element(out, k, DST_TYPE, bits);
    }
    store(dst, bytes, out);
}

KERNEL void strided_map(PARAMETERS) {
    const Plan *p = &plan;
    GLOBAL const u8 *src = src_buffer + src_start;
    GLOBAL u8 *dst = dst_buffer + dst_start;
    UNROLL for (u32 nth = 0; nth < ITEMS_PER_THREAD; nth++) {
        u32 item = (BLOCK * ITEMS_PER_THREAD + nth) * THREADS + THREAD;
        if (item >= p->items) return;
        Place at = locate(p, item);
        // Row n has its offset in `dst` at 2n, and at 2n + 1 the place of its first offset in `src`.
        // One thread applies all the repeats of a row, so they need no atomics and keep their order.
        GLOBAL const i64 *rows = (GLOBAL const i64 *)(tables + p->rows_start);
        i64 row = 2 * (p->first_row + at.beyond);
        i64 repeat = INDEXED ? rows[row + 1] : 0, end = INDEXED ? rows[row + 3] : 1;
        at.dst += INDEXED ? rows[row] : 0;
        for (; repeat < end; repeat++) {
            Place from = at;
            from.src += INDEXED ? rows[repeat] : 0;
            map_item(p, from, src, dst, tables);
        }
    }
}
