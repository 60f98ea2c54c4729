// out = finish(rows times columns), a tile for each group, from factors that lie in chunks.
//
// A stage holds DEPTH chunks for each of the tile's SLOTS: its rows, then its columns. Stages form
// a ring in local memory: while one is multiplied, the others are on their way. The step, one of
// step*.cl, says how they get there and how they are multiplied.
//
// Each 32 work-items share a block of 8 * ROWS by 4 * COLUMNS outputs. ROW_OF and the step's
// COLUMN_OF say which of them one member holds.

// SHARERS neighbouring work-items copy a slot, a SHARE of its chunks each, and each of them has
// OWNED slots. Neighbours should read neighbouring memory, be that the next slot or the next chunk.
enum { SHARE = DEPTH / SHARERS, APART = GROUP / SHARERS, OWNED = (SLOTS + APART - 1) / APART };
#define SLOT(n) (id / SHARERS + n * APART)
#define EACH_OWNED(n) EACH(n, OWNED) if (SLOTS % APART == 0 || SLOT(n) < SLOTS)

// Where a share's chunks lie. A negative offset stands for zeros, past the end of the sum.
typedef struct __attribute__((aligned(SHARE * sizeof(TAP)))) { TAP offsets[SHARE]; } Taps;

// `walked`, for a known rank and on those tracks alone that vary, since the epilogue is unrolled.
INLINE Place offset(TABLE Walk *walk, position number, int rank, ulong tracks) {
  Place place = {{0}};
  number = min(number, walk->count - 1);
  EACH(axis, 2) if (axis < rank - 1) place = carried(place, walk->axes + axis, &number);
  place = moved(place, &walk->axes[rank - 1].stride, number);
  EACH(track, TRACKS) if (!(tracks >> track & 1)) place.at[track] = 0;
  return place;
}

// A team holds just 8 neighbouring rows, so its stores of narrow results would be short. These pass
// through the ring instead, to be stored in whole columns. 8 more rows spread them over the banks.
typedef OUT_TYPE Column[TILE_ROWS + 8];
#define REGROUPED                                   \
  (sizeof(OUT_TYPE) < 4 && GROUP % TILE_ROWS == 0 && \
   sizeof(Column[TILE_COLUMNS]) <= sizeof(Stage[STAGES]))

KERNEL run(PARAMETERS) {
#ifdef WGMMA
  __local Stage *ring = large_ring();
#else
  __local Stage ring[STAGES] __attribute__((aligned(128)));  // or copies past the L1 cache crawl
#endif
  const uint id = get_local_id(0) % GROUP;  // tells the compiler its range
  const uint member = id % 32, share = id % SHARERS * SHARE, across = TILE_COLUMNS / (4 * COLUMNS);
  const uint top = id / 32 / across * 8 * ROWS, left = id / 32 % across * 4 * COLUMNS;
  const Place tile = located(tiles, get_group_id(0));
  const Item blank = {tile};

  __global const uint4 *sources[OWNED];
  __global const Taps *taps[OWNED];
  Taps next[OWNED];
  EACH_OWNED(n) {
    const int slot = SLOT(n), column = slot - TILE_ROWS;
    sources[n] = column < 0 ? FIRST_CHUNK(ROW_FACTOR, rows_in, tile.at[ROW] + slot)
                            : FIRST_CHUNK(COLUMN_FACTOR, columns_in, tile.at[COLUMN] + column);
    taps[n] = (__global const Taps *)(JOIN(view, TAPS) + tile.at[TAPS]);
    taps[n] += (column >= 0) * SHARERS + id % SHARERS;
    next[n] = *taps[n];
  }

  TOTAL totals[ROWS][COLUMNS];
  EACH(i, ROWS) EACH(j, COLUMNS) totals[i][j] = 0;

  int filled = 0;
  LOOP for (position step = 0; step < steps + STAGES - 1; step++) {
    const int oldest = filled == STAGES - 1 ? 0 : filled + 1;
    uint4 chunks[OWNED][SHARE];
    await_stage();
    barrier(CLK_LOCAL_MEM_FENCE);
    if (step < steps) EACH_OWNED(n) {
      EACH(d, SHARE) {
        const TAP tap = next[n].offsets[d];
        const bool exists = !RAGGED || tap >= 0;
        chunks[n][d] = start_copy(ring + filled, share + d, SLOT(n), sources[n] + tap, exists);
      }
      next[n] = taps[n][2 * SHARERS * min(step + 1, steps - 1)];
    }
    end_stage();
    if (step >= STAGES - 1) multiply(PASS_VIEWS, blank, ring + oldest, top, left, member, totals);
    if (step < steps) EACH_OWNED(n) EACH(d, SHARE) {
      end_copy(PASS_VIEWS, blank, ring + filled, share + d, SLOT(n), chunks[n][d]);
    }
    filled = oldest;
  }

  __local Column *finished = (__local Column *)ring;
  if (REGROUPED) barrier(CLK_LOCAL_MEM_FENCE);
  position rows[ROWS];
  Place places[ROWS];
  EACH(i, ROWS) {
    rows[i] = tile.at[ROW] + top + ROW_OF(member, i);
    places[i] = offset(rows_out, rows[i], ROW_RANK, ROW_TRACKS);
  }
  EACH(j, COLUMNS) {
    const position column = tile.at[COLUMN] + left + COLUMN_OF(member, j);
    if (!REGROUPED && column >= columns_out->count) return;
    const Place beside = offset(columns_out, column, COLUMN_RANK, COLUMN_TRACKS);
    OUT_TYPE results[ROWS];
    position at[ROWS];
    EACH(i, ROWS) {
      Place place;
      EACH(track, TRACKS) place.at[track] = tile.at[track] + beside.at[track] + places[i].at[track];
      results[i] = finish(ITEM(finish, place), totals[i][j]);
      at[i] = place.at[OUT];
    }
    if (REGROUPED) {
      EACH(i, ROWS) finished[left + COLUMN_OF(member, j)][top + ROW_OF(member, i)] = results[i];
    } else if (rows[ROWS - 1] < rows_out->count) {
      // With the last form alone, compilers move each finish and its loads into a branch.
      EACH(i, ROWS) out[at[i]] = results[i];
    } else {
      EACH(i, ROWS) if (rows[i] < rows_out->count) out[at[i]] = results[i];
    }
  }
  if (!REGROUPED) return;

  barrier(CLK_LOCAL_MEM_FENCE);
  const position row = tile.at[ROW] + id % TILE_ROWS;
  if (row >= rows_out->count) return;
  const position first = tile.at[OUT] + offset(rows_out, row, ROW_RANK, ROW_TRACKS).at[OUT];
  const int count = min(columns_out->count - tile.at[COLUMN], (position)TILE_COLUMNS);
  _Pragma("unroll 8") for (int j = id / TILE_ROWS; j < count; j += GROUP / TILE_ROWS) {
    const Place beside = offset(columns_out, tile.at[COLUMN] + j, COLUMN_RANK, COLUMN_TRACKS);
    out[first + beside.at[OUT]] = finished[j][id % TILE_ROWS];
  }
}
