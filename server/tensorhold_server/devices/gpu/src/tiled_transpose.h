// A box whose arrays are contiguous along different loops. A block reads one tile into shared memory in
// the order of `src`, and writes it out in the order of `dst`, so that both sides move whole vectors.
//
// Element (i, j, r) of a tile lies at `i * src_pitch + j * RUN + r` in `src`, and at
// `j * dst_pitch + i * RUN + r` in `dst`. Where a pitch is the tile's own, as with three channels or
// with blocks, that side is one dense stretch and its vectors run across the ends of rows.
//
// A ragged side's stretches start anywhere within a vector. Its vectors stay aligned, and overhang both ends.

#define READS (SRC_VECTOR * SIZE(SRC_TYPE) < 16 ? NARROW_BATCH : BATCH)

typedef struct {
    LOCAL u8 *memory;
    u32 shift;  // of the first element, so that every row is aligned as it is in `src`
    u32 rows, padded_rows, columns;
} Tile;

// Where row `i` starts in shared memory. The skew spreads the rows that a warp reads over the banks.
FUNCTION u32 row_start(const Plan *p, Tile tile, u32 i) { return tile.shift + i * PITCH + i / SKEW_ROWS * SKEW; }

FUNCTION void read_tile(const Plan *p, GLOBAL const u8 *src, Tile tile) {
    int size = SIZE(SRC_TYPE), stride = THREADS * SRC_VECTOR, length = tile.columns * RUN;
    int end = (tile.rows - 1) * PITCH + length, overhang = RAGGED_SRC ? SRC_VECTOR - 1 : 0;
    for (int first = THREAD * SRC_VECTOR - tile.shift; first < end; first += READS * stride) {
        uint4 in[NARROW_BATCH];
        UNROLL for (int n = 0; n < READS; n++) {
            int at = first + n * stride, i = (u32)(at + overhang) / PITCH, x = at - i * PITCH;
            bool needed = at < end && (DENSE_SRC || x < length);
            i64 offset = DENSE_SRC ? at : i * p->src_pitch + x;
            in[n] = needed ? load(src + offset * size, SRC_VECTOR * size) : NO_BYTES;
        }
        UNROLL for (int n = 0; n < READS; n++) {
            int at = first + n * stride;
            u32 place = RAGGED_SRC ? at + tile.shift : row_start(p, tile, (u32)at / PITCH) + (u32)at % PITCH;
            if (at < end) store_local(tile.memory + place * size, SRC_VECTOR * size, in[n]);
        }
    }
}

FUNCTION void write_tile(const Plan *p, Place at, GLOBAL u8 *dst, Tile tile, GLOBAL const u8 *tables) {
    int size = SIZE(DST_TYPE);
    u32 width = ROWS * PADDED_RUN, spare = RAGGED_DST ? DST_VECTOR : 0;
    u32 length = DENSE_DST ? tile.columns * width : tile.padded_rows * PADDED_RUN;
    u32 end = DENSE_DST ? length + spare : tile.columns * (width + spare);
    for (u32 first = THREAD * DST_VECTOR; first < end; first += THREADS * DST_VECTOR) {
        u32 stretch = DENSE_DST ? 0 : first / (width + spare);
        i64 origin = at.dst + stretch * p->dst_pitch;
        int start = (DENSE_DST ? first : first % (width + spare)) - (RAGGED_DST ? origin & (DST_VECTOR - 1) : 0);
        if (start >= (int)length) continue;
        uint4 out = NO_BYTES;
        UNROLL for (u32 k = 0; k < DST_VECTOR; k++) {
            u32 along = start + k, j = DENSE_DST ? along / width : stretch, x = DENSE_DST ? along % width : along;
            u32 i = x / PADDED_RUN, r = x % PADDED_RUN;
            if ((RAGGED_DST && along >= length) || (PADDED && (i >= tile.rows || r >= RUN))) continue;
            uint4 in = load_local(tile.memory + (row_start(p, tile, i) + j * RUN + r) * SIZE(SRC_TYPE), SIZE(SRC_TYPE));
            int tag = (int)at.tag + (int)i * ROW_TAG + (int)j * COLUMN_TAG + (int)r * RUN_TAG;
            out = with_element(out, k, DST_TYPE, mapped(p, element(in, 0, SRC_TYPE), tables, tag, 0));
        }
        GLOBAL u8 *to = dst + (origin + start) * size;
        if (!RAGGED_DST || (start >= 0 && start + DST_VECTOR <= length)) store(to, DST_VECTOR * size, out);
        else store_between(to, -start * size, (length - start) * size, out);
    }
}

KERNEL void tiled_transpose(PARAMETERS) {
    SHARED uint4 memory[SHARED_BYTES / 16];
    const Plan *p = &plan;
    Place at = locate(p, BLOCK);
    i64 top = (i64)(p->rows_first ? at.inner : at.second) * ROWS;
    i64 left = (i64)(p->rows_first ? at.second : at.inner) * COLUMNS;
    Tile tile;
    tile.memory = (LOCAL u8 *)memory;
    tile.shift = RAGGED_SRC ? at.src & (SRC_VECTOR - 1) : 0;
    tile.rows = (u32)max(min(p->all_rows - top, (i64)ROWS), (i64)0);
    tile.padded_rows = (u32)min(p->padded_rows - top, (i64)ROWS);
    tile.columns = (u32)min(p->all_columns - left, (i64)COLUMNS);

    if (tile.rows) read_tile(p, src_buffer + src_start + at.src * SIZE(SRC_TYPE), tile);
    BARRIER;
    write_tile(p, at, dst_buffer + dst_start, tile, tables);
}
