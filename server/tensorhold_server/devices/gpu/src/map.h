// What a map does to one element. `tables` starts with each tag's scale and bias, side by side.

#define READS_DST (MODE > AFFINE)

FUNCTION u64 mapped(const Plan *p, u64 bits, GLOBAL const u8 *tables, int tag, u64 old) {
    if (MODE == COPY) return bits;
    if (MODE != CONVERT) {
        u32 size = SIZE(COMPUTE_TYPE);
        uint4 pair = load(tables + (u64)(u32)tag * (2 * size), 2 * size);
        u64 other = READS_DST ? promoted(old, DST_TYPE, COMPUTE_TYPE) : element(pair, 1, COMPUTE_TYPE);
        bits = times(promoted(bits, SRC_TYPE, COMPUTE_TYPE), element(pair, 0, COMPUTE_TYPE), COMPUTE_TYPE);
        if (MODE == MULTIPLY) bits = times(other, bits, COMPUTE_TYPE);
        else if (MODE == DIVIDE) bits = over(other, bits, COMPUTE_TYPE);
        else bits = plus(other, bits, COMPUTE_TYPE);
    }
    return cast(bits, MODE == CONVERT ? SRC_TYPE : COMPUTE_TYPE, DST_TYPE);
}
