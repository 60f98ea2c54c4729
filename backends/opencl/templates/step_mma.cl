// The step of gemm.cl on NVIDIA's matrix units. One instruction multiplies 16 rows by 8 columns
// over two chunks.

// Four blocks of 8 chunks, whose addresses come from 8 work-items each.
INLINE uint4 fragments(__local const uint4 *chunk) {
  uint a, b, c, d;
  __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(ADDRESS(chunk)) : "memory");
  return (uint4)(a, b, c, d);
}

INLINE void multiply_block(TOTAL *upper, TOTAL *lower, uint4 a, uint2 b) {
  __asm__("mma.sync.aligned." MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : REGISTER(upper[0]), REGISTER(upper[1]), REGISTER(lower[0]), REGISTER(lower[1])
          : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

INLINE void multiply(VIEWS, Item blank, __local const Stage *stage, uint top, uint left,
                     uint member, TOTAL totals[ROWS][COLUMNS]) {
  const uint row = top + member % 16, column = TILE_ROWS + left + member / 16 * 8 + member % 8;
  EACH(d, DEPTH / 2) {
    __local const uint4 *rows = stage->chunks + PLACE(2 * d + member / 16, row);
    __local const uint4 *columns = stage->chunks + PLACE(2 * d + member / 8 % 2, column);
    uint4 a[ROWS / 2], b[COLUMNS / 4];
    EACH(i, ROWS / 2) a[i] = fragments(rows + PLACE(0, 16 * i));
    EACH(j, COLUMNS / 4) b[j] = fragments(columns + PLACE(0, 16 * j));
    EACH(j, COLUMNS / 4) EACH(i, ROWS / 2) {
      multiply_block(totals[2 * i] + 4 * j, totals[2 * i + 1] + 4 * j, a[i], b[j].lo);
      multiply_block(totals[2 * i] + 4 * j + 2, totals[2 * i + 1] + 4 * j + 2, a[i], b[j].hi);
    }
  }
}
