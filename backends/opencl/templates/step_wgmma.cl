// The step of gemm.cl on Hopper. With one instruction, four teams multiply their 64 rows by all
// the columns over two chunks, which they read from local memory.

// OpenCL C allows 48 KiB of local memory, and Hopper's target more.
INLINE __local Stage *large_ring(void) {
  uint address;
  __asm__ volatile(HOPPER_ONLY ".shared .align 1024 .b8 stages[%1]; mov.u32 %0, stages;"
                   : "=r"(address) : "n"(sizeof(Stage[STAGES])));
  return (__local Stage *)(ulong)address;
}

// PTX's matrix descriptor: where the chunks start, and the steps to the next chunk of a slot and
// to the eighth next slot, all in chunks. Last comes the kind of swizzle.
INLINE ulong descriptor(__local const Stage *stage, int d, uint slot) {
  const ulong start = ADDRESS(stage->chunks + PLACE(d, 0) + PLACE(0, slot)) / 16 % 0x4000;
  const ulong swizzle = SHARERS > 1;  // within 128 bytes, as DEPTH is 8
  return start | (ulong)PLACE(1, 0) << 16 | (ulong)PLACE(0, 8) << 32 | swizzle << 62;
}

INLINE void multiply(VIEWS, Item blank, __local const Stage *stage, uint top, uint left,
                     uint member, TOTAL totals[ROWS][COLUMNS]) {
  __asm__ volatile(HOPPER_ONLY "wgmma.fence.sync.aligned;" : TOTALS :: "memory");
  EACH(d, DEPTH / 2) {
    const ulong a = descriptor(stage, 2 * d, top / 64 * 64);
    const ulong b = descriptor(stage, 2 * d, TILE_ROWS);
    __asm__ volatile(HOPPER_ONLY "wgmma.mma_async.sync.aligned." WGMMA
                     : TOTALS : "l"(a), "l"(b) : "memory");
  }
  __asm__ volatile(HOPPER_ONLY "wgmma.commit_group.sync.aligned;" ::: "memory");
  __asm__ volatile(HOPPER_ONLY "wgmma.wait_group.sync.aligned 0;" : TOTALS :: "memory");
}
