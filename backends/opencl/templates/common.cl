// What every template shares. source.py defines the capitalised names ahead of this text.

#pragma OPENCL FP_CONTRACT OFF

// rusticl 25.0 miscompiles our loops if inlining is forced, and 22.3 does if it is not.
#if RUSTICL_VERSION >= 25
#define INLINE static inline
#else
#define INLINE static inline __attribute__((always_inline))
#endif
#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define UNROLL _Pragma("unroll")
#define LOOP _Pragma("unroll 1")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
#if GPU
#define GPU_UNROLL UNROLL
#else
#define GPU_UNROLL LOOP
#endif
#define JOINED(a, b) a##b
#define JOIN(a, b) JOINED(a, b)

// On a CPU, rusticl crashes while compiling `?:` between a char and a constant.
#define SELECT(condition, a, b) condition ? a : b
#if RUSTICL_VERSION
#define SELECT_CHAR(condition, a, b) (b ^ (a ^ b) & -(int)condition)
#else
#define SELECT_CHAR SELECT
#endif

typedef POSITION position;
typedef JOIN(u, POSITION) unsigned_position;
#define IS_BELOW(i, size) ((unsigned_position)(i) < (unsigned_position)(size))  // and not negative

// These mirror walks.py.
enum { ALONG, ROW, COLUMN, OUT };
#define out view3
typedef struct { position at[TRACKS]; } Place;
typedef struct { position size, reciprocal, shift; Place stride; } Axis;
typedef struct { position rank, count, length; Place origin, step; Axis axes[RANK]; } Walk;

INLINE Place moved(Place place, TABLE Place *stride, position times) {
  EACH(track, TRACKS) place.at[track] += stride->at[track] * times;
  return place;
}

// Moves along an axis by the remainder of `number`, and carries the quotient over in it.
INLINE Place carried(Place place, TABLE Axis *axis, position *number) {
  const unsigned_position whole = *number;
  *number = (mul_hi(whole, (unsigned_position)axis->reciprocal) + whole) >> axis->shift;
  return moved(place, &axis->stride, whole - *number * axis->size);
}

// The place of a walk's number-th element, counted from `place`.
INLINE Place walked(Place place, TABLE Walk *walk, position number) {
  if (RANK == 1) return moved(place, &walk->axes->stride, number);
  GPU_UNROLL for (int axis = 0; axis < (GPU ? RANK : walk->rank); axis++) {
    if (axis < walk->rank) place = carried(place, walk->axes + axis, &number);
  }
  return place;
}

INLINE Place located(TABLE Walk *walk, position number) {
  const Place zero = {{0}};
  return walked(moved(zero, &walk->origin, 1), walk, number);
}

// What a formula sees: a place, and the elements that it loads from there.
#define FIELD(track, type, words) type element##track;
typedef struct { Place place; EACH_LOAD(FIELD) } Item;

#define FETCH(track, type, words) \
  if (loads >> track & 1) item.element##track = view##track[place.at[track]];

INLINE Item fetch(VIEWS, Place place, ulong loads) {
  Item item = {place};
  EACH_LOAD(FETCH)
  return item;
}

#define ITEM(formula, place) fetch(PASS_VIEWS, place, JOIN(formula, _loads))

// float16 is stored and converted without cl_khr_fp16.
INLINE float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }

INLINE ushort to_half(float value) {
  ushort bits;
  vstore_half_rte(value, 0, (half *)&bits);
  return bits;
}

// A device without subnormals compares them as zeros, but still selects and copies their bits. So
// its kernels flush each float as they read it.
INLINE float flushed(float x) {
  return as_float(as_uint(x) & (as_uint(x) & 0x7f800000 ? ~0u : 0x80000000));
}

// PoCL's erf flushes steps of its own for tiny arguments, where the function is a straight line.
INLINE float flushing_erf(float x) { return fabs(x) < 0x1p-14f ? x * 0x1.20dd76p0f : erf(x); }

// An integer of up to 16 bits as a float. GPUs add several times faster than they convert.
INLINE float from_small(int value) { return as_float(0x4b400000 + value) - 0x1.8p23f; }

// 8-bit division. half_recip is within 2^-10, so the product lies above the true quotient, and by
// less than 1 part in 255, which is too little to reach the next whole number.
INLINE int byte_quotient(int a, int b) {
  return from_small(a) * 0x1.008p0f * half_recip(from_small(b));
}
