// One chunk of a factor for gemm.cl: WIDTH neighbouring channels of one pixel, or padding.
// Both factors and the filters' sums share the kernel, since starting one takes longer than packing
// most weights.

#define PACK(factor, number, is_inside)                                                       \
  {                                                                                           \
    const Place place = walked(origin, factor##_chunks, number);                              \
    if (!IN_RUN(factor##_chunks, place, 0)) return;                                           \
    const Item blank = {place};                                                               \
    OUT_TYPE lanes[WIDTH];                                                                    \
    EACH(lane, WIDTH) lanes[lane] = factor##_fill(blank);                                     \
    if (is_inside) {                                                                          \
      Item items[WIDTH];                                                                      \
      fetch_run(PASS_VIEWS, factor##_chunks, place, factor##_value_loads, items);             \
      EACH(lane, WIDTH) {                                                                     \
        if (IN_RUN(factor##_chunks, place, lane)) lanes[lane] = factor##_value(items[lane]);  \
      }                                                                                       \
    }                                                                                         \
    store_vector(JOIN(view, factor##_track) + place.at[factor##_track], lanes);               \
  }

KERNEL run(PARAMETERS) {
  const Place origin = located(x_chunks, 0);
  position number = get_global_id(0);
#ifdef sum_track
  // The first groups sum one filter each.
  __local uint total;
  if (get_group_id(0) < filters->count) {
    const Place filter = walked(origin, filters, get_group_id(0));
    const int id = get_local_id(0);
    uint share = 0;
    for (position n = id; n < terms->count; n += GROUP) {
      share += term(ITEM(term, walked(filter, terms, n)));
    }
    if (id == 0) total = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_add(&total, share);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (id == 0) JOIN(view, sum_track)[filter.at[sum_track]] = total;
    return;
  }
  number -= filters->count * GROUP;
#endif
  const position rest = number - weight_chunks->count;
  if (rest < 0) {
    PACK(weight, number, true)
  } else if (rest < x_chunks->count) {
    PACK(x, rest, IS_BELOW(place.at[ROW] - top, height) && IS_BELOW(place.at[COLUMN] - left, width))
  }
}
