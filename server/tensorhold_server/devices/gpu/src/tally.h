// What one thread has seen: cheaper to add an element to than a State, and turned into one at the end.

typedef struct {
    u64 total;                  // in WIDE_TYPE
    u64 least, most;            // in COMPARED_TYPE
    double origin, sum, sumsq;  // of distances from the first element, so that a variance does not cancel
    int position, count, nans;
    int byte_sum, byte_sumsq;   // bytes come too fast to widen each; a tally takes few enough for these
} Tally;

#define TAKES_BYTES (SIZE(SRC_TYPE) == 1 && !IS_FLOAT(SRC_TYPE))
#define SUMS_BYTES (TAKES_BYTES && (HAS_MOMENTS || (IS_TOTAL && KIND != PROD)))
// A byte is compared with its position below it, so that one instruction finds the first extreme.
#define RANKS_BYTES (TAKES_BYTES && HAS_POSITION)
#define POSITION_BITS 23
#define RANK_OF(position) (((position) ^ -SEEKS_MOST) & ((1 << POSITION_BITS) - 1))

// The narrowest type that `beats` knows and that holds every element.
#define COMPARED_TYPE                                                            \
    (IS_FLOAT(SRC_TYPE) ? (SRC_TYPE == FLOAT64 ? FLOAT64 : FLOAT32)              \
                        : SIZE(SRC_TYPE) <= 2 || SRC_TYPE == INT32 ? INT32 : WIDE_TYPE)

// The position starts at 0: if no element beats the starting extreme, then they all equal it.
FUNCTION Tally empty_tally(const Plan *p) {
    Tally tally = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0};
    if (KIND == PROD) tally.total = cast(1, UINT8, WIDE_TYPE);
    int type = COMPARED_TYPE;
    u64 infinity = type == FLOAT32 ? INFINITY_32 : (u64)0x7ff << 52;
    u64 sign = all_ones(type) ^ all_ones(type) >> 1;
    tally.least = IS_FLOAT(type) ? infinity : greatest_integer(type);
    tally.most = IS_FLOAT(type) ? infinity | sign : IS_SIGNED(type) ? sign : 0;
    return tally;
}

FUNCTION void take(const Plan *p, Tally *tally, u64 bits, int position) {
    double value = double_of(bits, SRC_TYPE);
    if (SUMS_BYTES) {
        int byte = (int)integer_of(bits, SRC_TYPE);
        tally->byte_sum += KIND == ASUM ? max(byte, -byte) : byte;
        tally->byte_sumsq += byte * byte;
        tally->count++;
    } else if (IS_TOTAL) {
        u64 wide = WIDE_TYPE == FLOAT64 ? as_ulong(value) : (u64)integer_of(bits, SRC_TYPE);
        if (KIND == SUM) tally->total = plus(tally->total, wide, WIDE_TYPE);
        if (KIND == PROD) tally->total = times(tally->total, wide, WIDE_TYPE);
        if (KIND == ASUM) tally->total = as_ulong(as_double(tally->total) + fabs(value));
        if (KIND == SUMSQ) tally->total = as_ulong(fma(value, value, as_double(tally->total)));
    } else if (KIND == STATS && IS_FLOAT(SRC_TYPE) && !isfinite(value)) {
        tally->nans += value != value;
        return;
    } else if (HAS_MOMENTS) {
        if (!tally->count++) tally->origin = value;
        double distance = value - tally->origin;
        tally->sum += distance;
        tally->sumsq = fma(distance, distance, tally->sumsq);
    }
    if (IS_TOTAL || KIND == MOMENTS) return;
    u64 key = integer_of(bits, SRC_TYPE);
    if (COMPARED_TYPE == FLOAT32) key = as_uint(float_of((u32)bits, SRC_TYPE));
    if (SIZE(COMPARED_TYPE) == 4) key = (u32)key;
    if (RANKS_BYTES) key = (u32)((int)key * (1 << POSITION_BITS) + RANK_OF(0) + (SEEKS_MOST ? -position : position));
    if (COMPARED_TYPE == INT32 && (RANKS_BYTES || !HAS_POSITION)) {
        tally->most = (u32)max((int)tally->most, (int)key);
        tally->least = (u32)min((int)tally->least, (int)key);
        return;
    }
    if ((KIND == STATS || SEEKS_MOST) && beats(key, tally->most, COMPARED_TYPE, true)) {
        tally->most = key;
        tally->position = position;
    }
    if (!SEEKS_MOST && beats(key, tally->least, COMPARED_TYPE, false)) {
        tally->least = key;
        tally->position = position;
    }
}

// The tally's position n stands for `first + n * step` along the sweep.
FUNCTION State state_of(const Plan *p, Tally tally, i64 first, i64 step) {
    if (SUMS_BYTES) {
        tally.total = cast((u32)(KIND == SUMSQ ? tally.byte_sumsq : tally.byte_sum), INT32, WIDE_TYPE);
        tally.sum = tally.byte_sum;
        tally.sumsq = tally.byte_sumsq;
    }
    if (RANKS_BYTES) {
        int key = (int)(SEEKS_MOST ? tally.most : tally.least);
        tally.position = RANK_OF(key);
        tally.most = tally.least = (u32)(key >> POSITION_BITS);
    }
    u64 least = cast(tally.least, COMPARED_TYPE, WIDE_TYPE);
    u64 most = cast(tally.most, COMPARED_TYPE, WIDE_TYPE);
    State state = {{IS_TOTAL ? tally.total : SEEKS_MOST ? most : least, 0, 0, least, most, (u64)tally.nans}};
    state.field[POSITION] = first + tally.position * step;
    if (HAS_MOMENTS) {
        double offset = tally.sum / max(tally.count, 1), m2 = tally.sumsq - tally.sum * offset;
        if (SUMS_BYTES) m2 = (tally.sumsq * tally.count - tally.sum * tally.sum) / max(tally.count, 1);  // exact
        if (isinf(tally.sumsq) && isfinite(tally.sum)) m2 = tally.sumsq;
        state.field[COUNT] = tally.count;
        state.field[MEAN] = as_ulong(tally.origin + offset);
        state.field[M2] = as_ulong(m2 < 0 ? 0.0 : m2);
    }
    return state;
}
