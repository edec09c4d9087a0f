// A number travels as its bits, zero-extended to 64, beside a type code. Where the code is a constant,
// the compiler folds every branch here away.

#define SIZE(type) ((type) & 15)
#define FAMILY(type) ((type) >> 4)
#define IS_SIGNED(type) (FAMILY(type) == FAMILY(INT64))
#define IS_FLOAT(type) (FAMILY(type) >= FAMILY(FLOAT64))
#define INFINITY_32 0x7f800000u

FUNCTION u64 all_ones(int type) { return ~(u64)0 >> (64 - 8 * SIZE(type)); }
FUNCTION u64 greatest_integer(int type) { return all_ones(type) >> IS_SIGNED(type); }
FUNCTION i64 least_integer(int type) { return IS_SIGNED(type) ? ~(i64)greatest_integer(type) : 0; }

FUNCTION i64 integer_of(u64 bits, int type) {
    if (type == BOOL) return bits != 0;
    if (type == INT8) return (signed char)bits;
    if (type == INT16) return (short)bits;
    return type == INT32 ? (i64)(int)bits : (i64)bits;
}

// bfloat16 or a float8. `overflow` is the code of infinity, or of NaN in a format without one.
typedef struct { u32 mantissa, bias, sign, overflow; } Format;

FUNCTION Format format_of(int type) {
    Format format;
    format.mantissa = type == BFLOAT16 ? 7 : type == FLOAT8_E4M3FN ? 3 : 2;
    format.sign = 8 * SIZE(type) - 1;
    u32 exponents = 1u << (format.sign - format.mantissa);
    format.bias = exponents / 2 - 1;
    format.overflow = type == FLOAT8_E4M3FN ? 0x7f : (exponents - 1) << format.mantissa;
    return format;
}

// Exact, for every float type but float64.
FUNCTION float float_of(u32 bits, int type) {
    if (type == FLOAT32) return as_float(bits);
    if (type == BFLOAT16) return as_float(bits << 16);
    if (type == FLOAT16) return from_half((u16)bits);
    Format format = format_of(type);
    // Move the fields to a float's places. A product then corrects the exponent, of subnormals too.
    u32 gap = 8 - (format.sign - format.mantissa);
    u32 fields = (u32)((int)(bits << (31 - format.sign)) >> gap) & (0x80000000u | 0x7fffffffu >> gap);
    float value = as_float(fields) * as_float((254 - format.bias) << 23);
    float overflow = as_float((format.overflow << (23 - format.mantissa)) + ((127 - format.bias) << 23));
    return fabs(value) >= overflow ? as_float(as_uint(value) | INFINITY_32) : value;
}

FUNCTION double double_of(u64 bits, int type) {
    if (type == FLOAT64) return as_double(bits);
    if (IS_FLOAT(type)) return float_of((u32)bits, type);
    if (type == UINT64) return (double)bits;
    i64 integer = integer_of(bits, type);
    return SIZE(type) <= 2 ? (double)(int)integer : (double)integer;
}

FUNCTION u32 narrowed(float value, int type) {
    if (type == FLOAT16) return to_half(value);
    Format format = format_of(type);
    u32 dropped = 23 - format.mantissa, magnitude = as_uint(value) & 0x7fffffffu;
    u32 rebased = magnitude - ((127 - format.bias) << 23);
    u32 code = (rebased + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
    if (type != BFLOAT16 && magnitude < (128 - format.bias) << 23) {
        // The last bit of this power of two is worth one subnormal step, so the adder does the rounding.
        u32 anchor = (128 - format.bias + dropped) << 23;
        code = as_uint(as_float(magnitude) + as_float(anchor)) - anchor;
    }
    code = min(code, format.overflow);
    if (magnitude > INFINITY_32) code = format.overflow | 1u << (format.mantissa - 1);
    return code | (as_uint(value) >> 31 << format.sign);
}

// Rounding to odd first makes two roundings give what one would.
FUNCTION float rounded_to_odd(double value) {
    float nearest = (float)value;
    if (nearest == value || value != value) return nearest;
    return as_float((as_uint(nearest) - (fabs((double)nearest) > fabs(value))) | 1);
}

// The same for a 64-bit integer on its way to a double, which holds only 53 bits.
FUNCTION u64 with_sticky_bit(u64 bits, int type) {
    bool long_integer = !IS_FLOAT(type) && fabs(double_of(bits, type)) >= 9007199254740992.0;
    return long_integer && bits % 2048 ? bits / 2048 * 2048 | 2048 : bits;
}

FUNCTION u64 saturated(double value, int type) {
    double rounded = rint(value);
    if (value != value) return 0;
    if (rounded >= (double)greatest_integer(type)) return greatest_integer(type);
    if (rounded <= (double)least_integer(type)) return least_integer(type) & all_ones(type);
    return type == UINT64 ? (u64)rounded : (i64)rounded & all_ones(type);
}

// The float32 bits of a type that is only ever cast from. E8M0 is a bare exponent. The FNUZ types have no infinity,
// a bias that is one more than usual, and NaN where negative zero would be.
FUNCTION u32 widened(u32 bits, int type) {
    if (type == FLOAT8_E8M0FNU) return bits << 23 | (bits == 0 || bits == 0xff) << 22;
    if (bits == 0x80) return INFINITY_32 | 1u << 22;
    u32 mantissa = type == FLOAT8_E4M3FNUZ ? 3 : 2, bias = 64u >> mantissa;
    return as_uint(as_float((bits & 0x80) << 24 | (bits & 0x7f) << (23 - mantissa)) * as_float((254 - bias) << 23));
}

// The same results as `dtypes.cast`.
FUNCTION u64 cast(u64 bits, int from, int to) {
    if (from >= FLOAT8_E4M3FNUZ) {
        bits = widened((u32)bits, from);
        from = FLOAT32;
    }
    if (from == to) return bits;
    if (to == BOOL) return (IS_FLOAT(from) ? bits & all_ones(from) >> 1 : bits) != 0;
    if (to == FLOAT64) return as_ulong(double_of(bits, from));
    i64 integer = integer_of(bits, from);
    if (!IS_FLOAT(to) && !IS_FLOAT(from)) {
        if (IS_SIGNED(from) && integer < 0) return max(integer, least_integer(to)) & all_ones(to);
        return min((u64)integer, greatest_integer(to));
    }
    bool fits_float = SIZE(from) <= 2 || from == FLOAT32;
    if (!fits_float || (!IS_FLOAT(to) && SIZE(to) > 2)) {
        double wide = double_of(bits, from);
        if (!IS_FLOAT(to)) return saturated(wide, to);
        if (to != FLOAT32) return narrowed(rounded_to_odd(double_of(with_sticky_bit(bits, from), from)), to);
        return as_uint(from == FLOAT64 ? (float)wide : from == UINT64 ? (float)bits : (float)integer);
    }
    float value = IS_FLOAT(from) ? float_of((u32)bits, from) : (float)(int)integer;
    if (IS_FLOAT(to)) return to == FLOAT32 ? as_uint(value) : narrowed(value, to);
    float clipped = fmin(fmax(value, (float)least_integer(to)), (float)greatest_integer(to));
    return value != value ? 0 : (u32)(int)rint(clipped) & all_ones(to);
}

// Like `cast`, except that one integer type wraps around into another.
FUNCTION u64 promoted(u64 bits, int from, int to) {
    return IS_FLOAT(from) || IS_FLOAT(to) ? cast(bits, from, to) : integer_of(bits, from) & all_ones(to);
}

// Arithmetic in float32, float64 or an integer type.
FUNCTION u64 plus(u64 a, u64 b, int type) {
    if (type == FLOAT32) return as_uint(as_float((u32)a) + as_float((u32)b));
    return type == FLOAT64 ? as_ulong(as_double(a) + as_double(b)) : (a + b) & all_ones(type);
}

FUNCTION u64 times(u64 a, u64 b, int type) {
    if (type == FLOAT32) return as_uint(as_float((u32)a) * as_float((u32)b));
    return type == FLOAT64 ? as_ulong(as_double(a) * as_double(b)) : (a * b) & all_ones(type);
}

// Only floats divide.
FUNCTION u64 over(u64 a, u64 b, int type) {
    if (type == FLOAT32) return as_uint(divide_floats(as_float((u32)a), as_float((u32)b)));
    return as_ulong(as_double(a) / as_double(b));
}
