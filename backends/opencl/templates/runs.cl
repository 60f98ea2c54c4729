// Reading and writing runs: up to WIDTH elements, a step apart, of which the first must exist.
// Where they are aligned neighbours, they move as one vector.

#define IN_RUN(walk, place, lane) \
  ((lane) * (walk)->step.at[ALONG] < (walk)->length - (place).at[ALONG])
// Lanes past the end of the axis repeat the first one.
#define OFFSET(walk, place, lane, step) (IN_RUN(walk, place, lane) ? lane * step : 0)
#define IS_VECTOR(walk, place, track)                                                \
  (WIDTH > 1 && (walk)->step.at[track] == 1 && !((place).at[track] & (WIDTH - 1)) && \
   IN_RUN(walk, place, WIDTH - 1))

// A run's elements in one vector. Small ones are shifted in and out of its 32-bit words, since
// compilers make poor code for a vector of bytes. They must be put in order.
#define RUN(type, words, count) \
  union { words whole; type lanes[count]; uint word[(sizeof(words) + 3) / 4]; }
#define PER_WORD(run) (sizeof(run.whole) < 4 || sizeof(*run.lanes) > 2 ? 1 : 4 / sizeof(*run.lanes))
#define SHIFT(run, lane) (lane % PER_WORD(run) * (32 / PER_WORD(run)))
#define GET(type, run, lane)            \
  (PER_WORD(run) == 1 ? run.lanes[lane] \
                      : (type)(run.word[lane / PER_WORD(run)] >> SHIFT(run, lane)))
#define PUT(run, lane, value)                                                   \
  if (PER_WORD(run) == 1) {                                                     \
    run.lanes[lane] = value;                                                    \
  } else {                                                                      \
    const uint bits = (uint)(value) & ~0u >> (32 - 32 / PER_WORD(run));         \
    const uint earlier = SHIFT(run, lane) ? run.word[lane / PER_WORD(run)] : 0; \
    run.word[lane / PER_WORD(run)] = earlier | bits << SHIFT(run, lane);        \
  }

#define FETCH_RUN(track, type, words)                                                 \
  RUN(type, words, WIDTH) run##track;                                                 \
  if (loads >> track & 1) {                                                           \
    __global const type *first = view##track + place.at[track];                       \
    const position step = walk->step.at[track];                                       \
    if (IS_VECTOR(walk, place, track)) {                                              \
      run##track.whole = *(__global const words *)first;                              \
    } else if (WIDTH == 1 || step == 0) {                                             \
      EACH(lane, WIDTH) PUT(run##track, lane, *first)                                 \
    } else {                                                                          \
      EACH(lane, WIDTH) PUT(run##track, lane, first[OFFSET(walk, place, lane, step)]) \
    }                                                                                 \
  }

#define UNPACK(track, type, words)                                              \
  if (loads >> track & 1) {                                                     \
    EACH(lane, WIDTH) items[lane].element##track = GET(type, run##track, lane); \
  }

// Every load is under way before the first is unpacked, and thus waited for.
INLINE void fetch_run(VIEWS, TABLE Walk *walk, Place place, ulong loads, Item *items) {
  EACH(lane, WIDTH) items[lane].place = moved(place, &walk->step, OFFSET(walk, place, lane, 1));
  EACH_LOAD(FETCH_RUN)
  EACH_LOAD(UNPACK)
}

INLINE void store_vector(__global OUT_TYPE *first, const OUT_TYPE *results) {
  RUN(OUT_TYPE, OUT_WORDS, WIDTH) run;
  EACH(lane, WIDTH) PUT(run, lane, results[lane])
  *(__global OUT_WORDS *)first = run.whole;
}

INLINE void store_run(VIEWS, TABLE Walk *walk, Place place, const OUT_TYPE *results) {
  __global OUT_TYPE *first = out + place.at[OUT];
  if (IS_VECTOR(walk, place, OUT)) {
    store_vector(first, results);
  } else {
    EACH(lane, WIDTH) {
      if (IN_RUN(walk, place, lane)) first[lane * walk->step.at[OUT]] = results[lane];
    }
  }
}

// out = formula, over one run.
#define MAP_RUN(formula, walk, place)                           \
  {                                                             \
    Item items[WIDTH];                                          \
    OUT_TYPE results[WIDTH];                                    \
    fetch_run(PASS_VIEWS, walk, place, formula##_loads, items); \
    EACH(lane, WIDTH) results[lane] = formula(items[lane]);     \
    store_run(PASS_VIEWS, walk, place, results);                \
  }
