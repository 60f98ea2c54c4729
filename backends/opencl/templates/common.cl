// What every template shares. source.py defines the capitalised names ahead of this text.

#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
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

// Moves along an axis by the remainder of `number`, and leaves the quotient there.
INLINE Place wound(Place place, TABLE Axis *axis, position *number) {
  const unsigned_position whole = *number;
  *number = (mul_hi(whole, (unsigned_position)axis->reciprocal) + whole) >> axis->shift;
  return moved(place, &axis->stride, whole - *number * axis->size);
}

// The place of a walk's number-th element, counted from `place`.
INLINE Place walked(Place place, TABLE Walk *walk, position number) {
  if (RANK == 1) return moved(place, &walk->axes->stride, number);
  GPU_UNROLL for (int axis = 0; axis < (GPU ? RANK : walk->rank); axis++) {
    if (axis < walk->rank) place = wound(place, walk->axes + axis, &number);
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

// A run is up to WIDTH elements, a step apart. Its first one must exist.
#define IN_RUN(walk, place, lane) \
  ((place).at[ALONG] + (lane) * (walk)->step.at[ALONG] < (walk)->length)
// Lanes past the end of the axis repeat the first one.
#define SAFE(walk, place, lane) (IN_RUN(walk, place, lane) ? lane : 0)
#define IS_VECTOR(walk, place, track)                                                 \
  (WIDTH > 1 && (walk)->step.at[track] == 1 && !((place).at[track] & (WIDTH - 1)) && \
   IN_RUN(walk, place, WIDTH - 1))
#define RUN(type, words) union { words whole; type lanes[WIDTH]; }

#define FETCH_RUN(track, type, words)                                                     \
  words whole##track;                                                                     \
  if (loads >> track & 1) {                                                               \
    __global const type *first = view##track + place.at[track];                           \
    const position step = walk->step.at[track];                                           \
    if (IS_VECTOR(walk, place, track)) {                                                  \
      whole##track = *(__global const words *)first;                                      \
    } else {                                                                              \
      RUN(type, words) run;                                                               \
      if (WIDTH == 1 || step == 0) EACH(lane, WIDTH) run.lanes[lane] = *first;            \
      else EACH(lane, WIDTH) run.lanes[lane] = first[SAFE(walk, place, lane) * step];     \
      whole##track = run.whole;                                                           \
    }                                                                                     \
  }

#define UNPACK(track, type, words)                                  \
  if (loads >> track & 1) {                                         \
    const RUN(type, words) run = {whole##track};                    \
    EACH(lane, WIDTH) items[lane].element##track = run.lanes[lane]; \
  }

// Every load is under way before the first is unpacked, and thus waited for.
INLINE void fetch_run(VIEWS, TABLE Walk *walk, Place place, ulong loads, Item *items) {
  EACH(lane, WIDTH) items[lane].place = moved(place, &walk->step, SAFE(walk, place, lane));
  EACH_LOAD(FETCH_RUN)
  EACH_LOAD(UNPACK)
}

typedef RUN(OUT_TYPE, OUT_WORDS) Results;

INLINE void store_run(VIEWS, TABLE Walk *walk, Place place, Results results) {
  __global OUT_TYPE *first = out + place.at[OUT];
  if (IS_VECTOR(walk, place, OUT)) {
    *(__global OUT_WORDS *)first = results.whole;
  } else {
    EACH(lane, WIDTH) {
      if (IN_RUN(walk, place, lane)) first[lane * walk->step.at[OUT]] = results.lanes[lane];
    }
  }
}

// out = formula, over one run.
#define MAP_RUN(formula, walk, place)                                   \
  {                                                                     \
    Item items[WIDTH];                                                  \
    Results results;                                                    \
    fetch_run(PASS_VIEWS, walk, place, formula##_loads, items);         \
    EACH(lane, WIDTH) results.lanes[lane] = formula(items[lane]);       \
    store_run(PASS_VIEWS, walk, place, results);                        \
  }

// float16 is stored and converted without cl_khr_fp16.
INLINE float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }

INLINE ushort to_half(float value) {
  ushort bits;
  vstore_half_rte(value, 0, (half *)&bits);
  return bits;
}

// An integer of up to 16 bits as a float. GPUs add several times faster than they convert.
INLINE float from_small(int value) { return as_float(0x4b400000 + value) - 0x1.8p23f; }
