// Finding a thread's elements, and moving up to 16 aligned bytes of them at once.
//
// A load may reach beyond the elements that it needs, but only within one aligned vector.

#define PARAMETERS \
    GLOBAL const u8 *src_buffer, i64 src_start, GLOBAL u8 *dst_buffer, i64 dst_start, \
    GLOBAL const u8 *tables, BY_VALUE Plan plan

#define UNROLL_NEVER _Pragma("unroll 1")
#if SPECIALISED
#define UNROLL _Pragma("unroll")
#define BATCH 4  // loads in flight in each thread
#define NARROW_BATCH 8  // of less than 16 bytes each
#else
#define UNROLL UNROLL_NEVER
#define BATCH 1
#define NARROW_BATCH 1
#endif

// Offsets in elements, the indices of the two innermost loops, and what is left beyond the outermost.
typedef struct { i64 src, dst, tag; u32 inner, second, beyond; } Place;

// `item` is below 2^31, so that each division is a multiplication and a shift.
FUNCTION Place locate(const Plan *p, u32 item) {
    Place place = {p->src, p->dst, p->tag, 0, 0, 0};
    UNROLL for (u32 n = 0; n < RANK; n++) {
        u32 outer = (mul_hi(item, p->loops[n].magic) + item) >> p->shifts[n];
        u32 index = item - outer * p->loops[n].extent;
        place.src += index * p->loops[n].src;
        place.dst += index * p->loops[n].dst;
        place.tag += index * p->loops[n].tag;
        if (n == 0) place.inner = index;
        if (n == 1) place.second = index;
        item = outer;
    }
    place.beyond = item;
    return place;
}

#define NO_BYTES UINT4(0, 0, 0, 0)

#define DEFINE_ACCESS(load, store, SPACE)                                      \
    FUNCTION uint4 load(SPACE const u8 *at, u32 bytes) {                       \
        if (bytes == 16) return *(SPACE const uint4 *)at;                      \
        if (bytes == 8) {                                                      \
            u64 both = *(SPACE const u64 *)at;                                 \
            return UINT4((u32)both, (u32)(both >> 32), 0, 0);                  \
        }                                                                      \
        if (bytes == 4) return UINT4(*(SPACE const u32 *)at, 0, 0, 0);         \
        return UINT4(bytes == 2 ? (u32)*(SPACE const u16 *)at : *at, 0, 0, 0); \
    }                                                                          \
    FUNCTION void store(SPACE u8 *at, u32 bytes, uint4 pack) {                 \
        if (bytes == 16) *(SPACE uint4 *)at = pack;                            \
        else if (bytes == 8) *(SPACE u64 *)at = (u64)pack.y << 32 | pack.x;    \
        else if (bytes == 4) *(SPACE u32 *)at = pack.x;                        \
        else if (bytes == 2) *(SPACE u16 *)at = (u16)pack.x;                   \
        else *at = (u8)pack.x;                                                 \
    }

DEFINE_ACCESS(load, store, GLOBAL)
DEFINE_ACCESS(load_local, store_local, LOCAL)

FUNCTION u32 word_of(uint4 pack, u32 byte) { return byte < 4 ? pack.x : byte < 8 ? pack.y : byte < 12 ? pack.z : pack.w; }

// Only the bytes of a whole vector that lie from `low` up to `high`.
FUNCTION void store_between(GLOBAL u8 *at, int low, int high, uint4 pack) {
    UNROLL for (int byte = 0; byte < 16; byte += 4) {
        u32 word = word_of(pack, byte);
        if (low <= byte && byte + 4 <= high) *(GLOBAL u32 *)(at + byte) = word;
        else UNROLL for (int k = 0; k < 4; k++) if (low <= byte + k && byte + k < high) at[byte + k] = byte_of(word, k);
    }
}

FUNCTION u64 element(uint4 pack, u32 k, int type) {
    if (SIZE(type) == 8) return k ? (u64)pack.w << 32 | pack.z : (u64)pack.y << 32 | pack.x;
    u32 byte = k * SIZE(type), word = word_of(pack, byte);
    return SIZE(type) == 1 && byte % 4 ? byte_of(word, byte % 4) : word >> (byte % 4 * 8) & (u32)all_ones(type);
}

// Element `k` must still be zero.
FUNCTION uint4 with_element(uint4 pack, u32 k, int type, u64 bits) {
    u32 byte = k * SIZE(type), low = (u32)bits << (byte % 4 * 8);
    u32 high = SIZE(type) == 8 ? (u32)(bits >> 32) : 0;
    pack.x |= byte / 4 == 0 ? low : 0;
    pack.y |= byte / 4 == 1 ? low : byte == 0 ? high : 0;
    pack.z |= byte / 4 == 2 ? low : 0;
    pack.w |= byte / 4 == 3 ? low : byte == 8 ? high : 0;
    return pack;
}

FUNCTION u64 load_element(GLOBAL const u8 *array, i64 index, int type) {
    return element(load(array + index * SIZE(type), SIZE(type)), 0, type);
}
