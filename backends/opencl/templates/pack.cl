// One chunk of a factor for gemm.cl: WIDTH neighbouring channels of one pixel, or padding.

KERNEL run(PARAMETERS) {
  const position number = get_global_id(0);
  if (number >= chunks->count) return;
  const Place place = located(chunks, number);
  if (!IN_RUN(chunks, place, 0)) return;
  const Item blank = {place};
  OUT_TYPE lanes[WIDTH];
  EACH(lane, WIDTH) lanes[lane] = fill(blank);
  if (IS_BELOW(place.at[ROW] - top, height) && IS_BELOW(place.at[COLUMN] - left, width)) {
    Item items[WIDTH];
    fetch_run(PASS_VIEWS, chunks, place, value_loads, items);
    EACH(lane, WIDTH) if (IN_RUN(chunks, place, lane)) lanes[lane] = value(items[lane]);
  }
  store_vector(out + place.at[OUT], lanes);
}
