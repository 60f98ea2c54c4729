// out = value. Each work-item takes one run.

KERNEL run(PARAMETERS) {
  const position number = get_global_id(0);
  if (number >= outputs->count) return;
  const Place place = located(outputs, number);
  if (IN_RUN(outputs, place, 0)) MAP_RUN(value, outputs, place)
}
