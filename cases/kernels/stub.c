/* cc -O2 -shared -fPIC $stem.c -o $stem.so -lm
   tensorop fuzz $op --kernel $stem.so:$function --dtype $dtype */

#include <stdint.h>
#include <string.h>

#define TENSOROP_REFUSED 77

typedef struct {
    void *data;
    const char *dtype;              // "float32", "int8" and so on
    int64_t size, rank;             // how many elements, and how many axes
    const int64_t *shape, *strides; // strides count elements; an output is always dense
    int64_t channels, axis;         // how many scales along which axis; 0 if it is not quantized
    const float *scales;
    const int64_t *zero_points;
} tensorop_tensor;

static int is_dense(const tensorop_tensor *tensor) {
    int64_t step = 1;
    for (int64_t axis = tensor ? tensor->rank : 0; axis-- > 0; step *= tensor->shape[axis])
        if (tensor->shape[axis] > 1 && tensor->strides[axis] != step) return 0;
    return 1;
}

// The function's arguments, in order. A parameter that you take out of both keeps its default.
const char ${function}_arguments[] = "$names";

/* $doc */
int $function(
$arguments
) {
    if (strcmp($first->dtype, "$dtype") != 0) return TENSOROP_REFUSED;
    if ($strided) return TENSOROP_REFUSED;

    // Your kernel goes here.

    return 0;
}
