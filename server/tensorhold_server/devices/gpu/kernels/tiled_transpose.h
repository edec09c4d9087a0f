// A box whose arrays are contiguous along different loops. A block reads one tile into shared memory in
// the order of `src`, and writes it out in the order of `dst`, so that both sides move whole vectors.
//
// Element (i, j, r) of a tile lies at `i * src_pitch + j * RUN + r` in `src`, and at
// `j * dst_pitch + i * RUN + r` in `dst`. Where a pitch is the tile's own, as with three channels or
// with blocks, that side is one dense stretch and its vectors run across the ends of rows.

// Where row `i` starts in shared memory. The skew spreads the rows that a warp reads over the banks.
FUNCTION u32 row_start(const Plan *p, u32 i) { return i * PITCH + i / SKEW_ROWS * SKEW; }

FUNCTION void read_tile(const Plan *p, GLOBAL const u8 *src, LOCAL u8 *tile, u32 rows, u32 columns) {
    u32 size = SIZE(SRC_TYPE), stride = THREADS * SRC_VECTOR, end = (rows - 1) * PITCH + columns * RUN;
    for (u32 first = THREAD * SRC_VECTOR; first < end; first += BATCH * stride) {
        uint4 in[BATCH];
        UNROLL for (u32 n = 0; n < BATCH; n++) {
            u32 at = first + n * stride, i = at / PITCH, x = at % PITCH;
            bool needed = at < end && (DENSE_SRC || x < columns * RUN);
            i64 offset = DENSE_SRC ? at : i * p->src_pitch + x;
            in[n] = needed ? load(src + offset * size, SRC_VECTOR * size) : NO_BYTES;
        }
        UNROLL for (u32 n = 0; n < BATCH; n++) {
            u32 at = first + n * stride, place = row_start(p, at / PITCH) + at % PITCH;
            if (at < end) store_local(tile + place * size, SRC_VECTOR * size, in[n]);
        }
    }
}

KERNEL void tiled_transpose(PARAMETERS) {
    SHARED uint4 memory[SHARED_BYTES / 16];
    LOCAL u8 *tile = (LOCAL u8 *)memory;
    const Plan *p = &plan;
    Place at = locate(p, BLOCK);
    i64 top = (i64)(p->rows_first ? at.inner : at.second) * ROWS;
    i64 left = (i64)(p->rows_first ? at.second : at.inner) * COLUMNS;
    u32 rows = (u32)max(min(p->all_rows - top, (i64)ROWS), (i64)0);
    u32 padded_rows = (u32)min(p->padded_rows - top, (i64)ROWS);
    u32 columns = (u32)min(p->all_columns - left, (i64)COLUMNS);

    if (rows) read_tile(p, src_buffer + src_start + at.src * SIZE(SRC_TYPE), tile, rows, columns);
    BARRIER;

    GLOBAL u8 *dst = dst_buffer + dst_start + at.dst * SIZE(DST_TYPE);
    u32 width = ROWS * PADDED_RUN;
    for (u32 first = THREAD * DST_VECTOR; first < columns * width; first += THREADS * DST_VECTOR) {
        u32 column = first / width, start = first % width;
        if (start >= padded_rows * PADDED_RUN) continue;
        uint4 out = NO_BYTES;
        UNROLL for (u32 k = 0; k < DST_VECTOR; k++) {
            // Said in two ways, so that the compiler sees what neighbours have in common.
            u32 x = width % DST_VECTOR ? (start + k) % width : start + k;
            u32 j = width % DST_VECTOR ? column + (start + k) / width : column;
            u32 i = x / PADDED_RUN, r = x % PADDED_RUN;
            if (PADDED && (i >= rows || r >= RUN)) continue;
            uint4 in = load_local(tile + (row_start(p, i) + j * RUN + r) * SIZE(SRC_TYPE), SIZE(SRC_TYPE));
            int tag = (int)at.tag + (int)i * ROW_TAG + (int)j * COLUMN_TAG + (int)r * RUN_TAG;
            out = with_element(out, k, DST_TYPE, mapped(p, element(in, 0, SRC_TYPE), tables, tag, 0));
        }
        store(dst + (column * p->dst_pitch + start) * SIZE(DST_TYPE), DST_VECTOR * SIZE(DST_TYPE), out);
    }
}
