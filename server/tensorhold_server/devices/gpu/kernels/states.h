// The states of `plan/states.py`, and how two of them merge. In memory, each field is an array of its own.

typedef struct { u64 field[6]; } State;
enum { VALUE, POSITION };
enum { COUNT, MEAN, M2, LEAST, MOST, NANS };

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

FUNCTION void store_state(const Plan *p, GLOBAL u8 *states, i64 chunk, i64 output, State state) {
    EACH_FIELD(n) ((GLOBAL u64 *)states)[(n * p->chunks + chunk) * p->outputs + output] = state.field[n];
}
