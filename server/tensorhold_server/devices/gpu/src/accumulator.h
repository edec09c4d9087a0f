// What one thread has seen: cheaper to add an element to than a State, and turned into one at the end.

typedef struct {
    u64 total;                  // in WIDE_TYPE
    u64 least, most;            // in COMPARED_TYPE
    double origin, sum, sumsq;  // of distances from the first element, so that a variance does not cancel
    int position, count, nans;
    int byte_sum, byte_sumsq;   // bytes come too fast to widen each; an accumulator takes few enough for these
} Accumulator;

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
FUNCTION Accumulator empty_accumulator(const Plan *p) {
    Accumulator acc = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0};
    if (KIND == PROD) acc.total = cast(1, UINT8, WIDE_TYPE);
    int type = COMPARED_TYPE;
    u64 infinity = type == FLOAT32 ? INFINITY_32 : (u64)0x7ff << 52;
    u64 sign = all_ones(type) ^ all_ones(type) >> 1;
    acc.least = IS_FLOAT(type) ? infinity : greatest_integer(type);
    acc.most = IS_FLOAT(type) ? infinity | sign : IS_SIGNED(type) ? sign : 0;
    return acc;
}

FUNCTION void take(const Plan *p, Accumulator *acc, u64 bits, int position) {
    double value = double_of(bits, SRC_TYPE);
    if (SUMS_BYTES) {
        int byte = (int)integer_of(bits, SRC_TYPE);
        acc->byte_sum += KIND == ASUM ? max(byte, -byte) : byte;
        acc->byte_sumsq += byte * byte;
        acc->count++;
    } else if (IS_TOTAL) {
        u64 wide = WIDE_TYPE == FLOAT64 ? as_ulong(value) : (u64)integer_of(bits, SRC_TYPE);
        if (KIND == SUM) acc->total = plus(acc->total, wide, WIDE_TYPE);
        if (KIND == PROD) acc->total = times(acc->total, wide, WIDE_TYPE);
        if (KIND == ASUM) acc->total = as_ulong(as_double(acc->total) + fabs(value));
        if (KIND == SUMSQ) acc->total = as_ulong(fma(value, value, as_double(acc->total)));
    } else if (KIND == STATS && IS_FLOAT(SRC_TYPE) && !isfinite(value)) {
        acc->nans += value != value;
        return;
    } else if (HAS_MOMENTS) {
        if (!acc->count++) acc->origin = value;
        double distance = value - acc->origin;
        acc->sum += distance;
        acc->sumsq = fma(distance, distance, acc->sumsq);
    }
    if (IS_TOTAL || KIND == MOMENTS) return;
    u64 key = integer_of(bits, SRC_TYPE);
    if (COMPARED_TYPE == FLOAT32) key = as_uint(float_of((u32)bits, SRC_TYPE));
    if (SIZE(COMPARED_TYPE) == 4) key = (u32)key;
    if (RANKS_BYTES) key = (u32)((int)key * (1 << POSITION_BITS) + RANK_OF(0) + (SEEKS_MOST ? -position : position));
    if (COMPARED_TYPE == INT32 && (RANKS_BYTES || !HAS_POSITION)) {
        acc->most = (u32)max((int)acc->most, (int)key);
        acc->least = (u32)min((int)acc->least, (int)key);
        return;
    }
    if ((KIND == STATS || SEEKS_MOST) && beats(key, acc->most, COMPARED_TYPE, true)) {
        acc->most = key;
        acc->position = position;
    }
    if (!SEEKS_MOST && beats(key, acc->least, COMPARED_TYPE, false)) {
        acc->least = key;
        acc->position = position;
    }
}

// The accumulator's position n stands for `first + n * step` along the pass.
FUNCTION State state_of(const Plan *p, Accumulator acc, i64 first, i64 step) {
    if (SUMS_BYTES) {
        acc.total = cast((u32)(KIND == SUMSQ ? acc.byte_sumsq : acc.byte_sum), INT32, WIDE_TYPE);
        acc.sum = acc.byte_sum;
        acc.sumsq = acc.byte_sumsq;
    }
    if (RANKS_BYTES) {
        int key = (int)(SEEKS_MOST ? acc.most : acc.least);
        acc.position = RANK_OF(key);
        acc.most = acc.least = (u32)(key >> POSITION_BITS);
    }
    u64 least = cast(acc.least, COMPARED_TYPE, WIDE_TYPE);
    u64 most = cast(acc.most, COMPARED_TYPE, WIDE_TYPE);
    State state = {{IS_TOTAL ? acc.total : SEEKS_MOST ? most : least, 0, 0, least, most, (u64)acc.nans}};
    state.field[POSITION] = first + acc.position * step;
    if (HAS_MOMENTS) {
        double offset = acc.sum / max(acc.count, 1), m2 = acc.sumsq - acc.sum * offset;
        if (SUMS_BYTES) m2 = (acc.sumsq * acc.count - acc.sum * acc.sum) / max(acc.count, 1);  // exact
        if (isinf(acc.sumsq) && isfinite(acc.sum)) m2 = acc.sumsq;
        state.field[COUNT] = acc.count;
        state.field[MEAN] = as_ulong(acc.origin + offset);
        state.field[M2] = as_ulong(m2 < 0 ? 0.0 : m2);
    }
    return state;
}
