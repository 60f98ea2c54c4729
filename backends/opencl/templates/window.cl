// Sliding windows, tap by tap in the order channel, row, column: pools, depthwise and fixed-point
// convolutions, and any other too thin for gemm.cl.
//
// A work-item takes ROWS outputs of one column for FILTERS filters. Padding and the ragged ends
// read the nearest element that exists, so that no load hides in a branch: where the window's
// sizes are constants, the compiler then loads what neighbouring rows share only once.

#if UNROLLED
#define EACH_TAP EACH
#else
#define EACH_TAP(i, count) for (position i = 0; i < (count); i++)
#endif

INLINE position nearest(position i, position size) { return max(min(i, size - 1), (position)0); }

KERNEL run(PARAMETERS) {
  const position number = get_global_id(0);
  if (number >= outputs->count) return;
  __constant Axis *filters = inner->axes, *down = filters + 1, *channels = filters + 2;
  __constant Axis *tap_rows = filters + 3, *tap_columns = filters + 4;
  const Place start = located(outputs, number);
  const Item blank = {start};
  const position filters_left = filters->size - start.at[ALONG];
  const position first_row = start.at[ROW] * stride_height - top;
  const position first_column = start.at[COLUMN] * stride_width - left;

  TOTAL totals[ROWS][FILTERS];
  EACH(r, ROWS) EACH(f, FILTERS) totals[r][f] = neutral(blank);

  _Pragma("unroll 1") for (position c = 0; c < channels->size; c++) {
    const Place channel = moved(start, &channels->stride, c);
    EACH_TAP(u, kernel_height) EACH_TAP(v, kernel_width) {
      const Place tap = moved(moved(channel, &tap_rows->stride, u), &tap_columns->stride, v);
      TOTAL weights[FILTERS];
      EACH(f, FILTERS) {
        const Place place = moved(tap, &filters->stride, f ? nearest(f, filters_left) : 0);
        weights[f] = weight_term(ITEM(weight_term, place));
      }
      const position column = first_column + v * dilation_width;
      const Place above = moved(channel, &tap_columns->stride, nearest(column, width));
      EACH(r, ROWS) {
        const position row = first_row + (r * stride_height + u * dilation_height);
        const Place place = moved(above, &tap_rows->stride, nearest(row, height));
        const bool inside = ((unsigned_position)row < height) & ((unsigned_position)column < width);
        const TOTAL found = x_term(ITEM(x_term, place)), x = inside ? found : neutral(blank);
        EACH(f, FILTERS) totals[r][f] = accumulate(blank, totals[r][f], x, weights[f]);
      }
    }
  }

  EACH(f, FILTERS) EACH(r, ROWS) {
    if (f >= filters_left || start.at[ROW] + r >= down->size) continue;
    const Place place = moved(moved(start, &filters->stride, f), &down->stride, r);
    out[place.at[OUT]] = finish(ITEM(finish, place), totals[r][f]);
  }
}
