// Partial states of reductions: how two merge, and how one becomes a result. In memory, each field is an array.

typedef struct { u64 field[6]; } State;
enum { VALUE, POSITION };
enum { COUNT, MEAN, M2, LEAST, MOST, NANS };  // M2 is the sum of squared distances from the mean

#define IS_TOTAL (KIND == SUM || KIND == PROD || KIND == ASUM || KIND == SUMSQ)
#define HAS_MOMENTS (KIND == MOMENTS || KIND == STATS)
#define HAS_POSITION (KIND == ARGMIN || KIND == ARGMAX)
#define SEEKS_MOST (KIND == MAX || KIND == ARGMAX)
#define EACH_FIELD(n) _Pragma("unroll") for (u32 n = 0; n < 6; n++) if (n < FIELDS)

// Whether `a` replaces `b` as the greatest, or the least. A NaN beats every number.
FUNCTION bool beats(u64 a, u64 b, int type, bool most) {
    if (type == FLOAT32) {
        float x = as_float((u32)a), y = as_float((u32)b);
        return !(most ? x <= y : x >= y) & (y == y);
    }
    if (type == FLOAT64) {
        double x = as_double(a), y = as_double(b);
        return !(most ? x <= y : x >= y) & (y == y);
    }
    if (type == INT32) return most ? (int)a > (int)b : (int)a < (int)b;
    if (type == INT64) return most ? (i64)a > (i64)b : (i64)a < (i64)b;
    return most ? a > b : a < b;
}

FUNCTION State merged(const Plan *p, State a, State b) {
    if (IS_TOTAL) {
        u64 x = a.field[VALUE], y = b.field[VALUE];
        a.field[VALUE] = KIND == PROD ? times(x, y, WIDE_TYPE) : plus(x, y, WIDE_TYPE);
        return a;
    }
    if (!HAS_MOMENTS) {
        bool wins = beats(b.field[VALUE], a.field[VALUE], WIDE_TYPE, SEEKS_MOST);
        bool loses = beats(a.field[VALUE], b.field[VALUE], WIDE_TYPE, SEEKS_MOST);
        if (wins || (HAS_POSITION && !loses && b.field[POSITION] < a.field[POSITION])) {
            a.field[VALUE] = b.field[VALUE];
            a.field[POSITION] = b.field[POSITION];
        }
        return a;
    }
    if (b.field[COUNT]) {
        double count = (double)a.field[COUNT], share = (double)b.field[COUNT] / (count + b.field[COUNT]);
        double gap = as_double(b.field[MEAN]) - as_double(a.field[MEAN]);
        a.field[COUNT] += b.field[COUNT];
        a.field[MEAN] = as_ulong(as_double(a.field[MEAN]) + gap * share);
        a.field[M2] = as_ulong(as_double(a.field[M2]) + as_double(b.field[M2]) + count * share * gap * gap);
    }
    if (beats(b.field[LEAST], a.field[LEAST], WIDE_TYPE, false)) a.field[LEAST] = b.field[LEAST];
    if (beats(b.field[MOST], a.field[MOST], WIDE_TYPE, true)) a.field[MOST] = b.field[MOST];
    a.field[NANS] += b.field[NANS];
    return a;
}

FUNCTION u64 finished(const Plan *p, State state) {
    u64 count = state.field[COUNT], nans = state.field[NANS];
    if (RESULT == OUTCOME) return cast(state.field[VALUE], WIDE_TYPE, RESULT_TYPE);
    if (RESULT == PLACE) return state.field[POSITION];
    if (RESULT == NAN_COUNT) return nans;
    if (RESULT == INFINITY_COUNT) return p->reduced - count - nans;
    if (KIND == STATS && !count) return cast(INFINITY_32 | 1 << 22, FLOAT32, RESULT_TYPE);  // NaN
    if (RESULT == FINITE_MIN) return cast(state.field[LEAST], WIDE_TYPE, RESULT_TYPE);
    if (RESULT == FINITE_MAX) return cast(state.field[MOST], WIDE_TYPE, RESULT_TYPE);
    if (RESULT == FINITE_MEAN) return cast(state.field[MEAN], FLOAT64, RESULT_TYPE);
    double value = RESULT == QUOTIENT ? double_of(state.field[VALUE], WIDE_TYPE) : as_double(state.field[M2]);
    value /= RESULT == FINITE_DEVIATION ? (double)count : as_double(p->divisor);
    if (RESULT == DEVIATION || RESULT == FINITE_DEVIATION) value = sqrt(value);
    return cast(as_ulong(value), FLOAT64, RESULT_TYPE);
}

FUNCTION State load_state(const Plan *p, GLOBAL const u8 *src, i64 pitch, i64 at) {
    State state = {{0, 0, 0, 0, 0, 0}};
    EACH_FIELD(n) state.field[n] = ((GLOBAL const u64 *)src)[n * pitch + at];
    return state;
}

FUNCTION void store_state(const Plan *p, GLOBAL u8 *dst, i64 at, State state) {
    if (RESULT == PARTIAL) {
        EACH_FIELD(n) ((GLOBAL u64 *)dst)[n * p->dst_pitch + at] = state.field[n];
    } else {
        uint4 result = with_element(NO_BYTES, 0, RESULT_TYPE, finished(p, state));
        store(dst + at * SIZE(RESULT_TYPE), SIZE(RESULT_TYPE), result);
    }
}
