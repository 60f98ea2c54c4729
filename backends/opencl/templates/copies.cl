// How the steps on NVIDIA's matrix units fill a stage: chunks go straight to local memory, while
// earlier stages are multiplied.

#define COLUMN_OF(member, j) ((member) % 4 * 2 + (j) / 2 * 8 + (j) % 2)
#define ADDRESS(pointer) ((uint)(ulong)(pointer))

// A copy is fast only if neighbours in global memory stay within the same 128 bytes. Where those
// are a slot's chunks, they are swizzled, so that 8 slots' chunks lie in different banks.
#if SHARERS == 1
#define PLACE(d, slot) ((d) * SLOTS + (slot))
#else
#define PLACE(d, slot) ((slot) * DEPTH + ((d) ^ (slot) * DEPTH / 8 % DEPTH))
#endif

typedef struct { uint4 chunks[SLOTS * DEPTH]; } Stage;

INLINE uint4 start_copy(__local Stage *stage, int d, uint slot, __global const uint4 *source,
                        bool exists) {
  const uint target = ADDRESS(&stage->chunks[PLACE(d, slot)]);
  __asm__ volatile("cp.async." CACHING ".shared.global [%0], [%1], 16, %2;"
                   :: "r"(target), "l"(source), "r"(exists ? 16 : 0) : "memory");
  return (uint4)0;
}

INLINE void end_copy(VIEWS, Item blank, __local Stage *stage, int d, uint slot, uint4 chunk) {}

INLINE void end_stage(void) { __asm__ volatile("cp.async.commit_group;" ::: "memory"); }

INLINE void await_stage(void) {
  __asm__ volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
#ifdef WGMMA
  __asm__ volatile("fence.proxy.async.shared::cta;" ::: "memory");  // shows it the copies
#endif
}
