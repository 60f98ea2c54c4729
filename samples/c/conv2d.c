/* An int8 convolution with its testbench, built once a case around a header from tensorop export.
 * It writes its output as raw bytes. -DBUG pads with 0 instead of the zero point. */
#include <stdint.h>
#include <stdio.h>

#ifdef BUG
#define PADDING 0
#else
#define PADDING CASE_X_ZERO_POINT
#endif

static int8_t out[CASE_OUT_SIZE];

/* gemmlowp's two roundings, for a multiplier below 1. */
static int8_t requantize(int32_t sum, int64_t multiplier, int64_t shift) {
    int64_t high = (sum * multiplier + (1 << 30)) >> 31;
    int64_t half = ((int64_t)1 << shift) >> 1;
    int64_t code = (high < 0 ? -((half - high) >> shift) : (high + half) >> shift);
    code += CASE_OUT_ZERO_POINT;
    return code < INT8_MIN ? INT8_MIN : code > INT8_MAX ? INT8_MAX : (int8_t)code;
}

static int32_t pixel(int64_t channel, int64_t row, int64_t column) {
    int64_t height = case_x_shape[2], width = case_x_shape[3];
    if (row < 0 || row >= height || column < 0 || column >= width) return PADDING;
    return case_x_data[(channel * height + row) * width + column];
}

static int32_t window_sum(int64_t filter, int64_t top, int64_t left) {
    const int8_t *weight = case_weights_data + filter * (CASE_WEIGHTS_SIZE / case_weights_shape[0]);
    int32_t sum = case_bias_data[filter];
    for (int64_t channel = 0; channel < case_weights_shape[1]; channel++)
        for (int64_t row = 0; row < case_weights_shape[2]; row++)
            for (int64_t column = 0; column < case_weights_shape[3]; column++)
                sum += (pixel(channel, top + row, left + column) - CASE_X_ZERO_POINT) * *weight++;
    return sum;
}

int main(void) {
    int8_t *next = out;
    for (int64_t filter = 0; filter < case_out_shape[1]; filter++)
        for (int64_t row = 0; row < case_out_shape[2]; row++)
            for (int64_t column = 0; column < case_out_shape[3]; column++) {
                int32_t sum = window_sum(filter, row * case_param_stride[0] - case_param_pad[0],
                                         column * case_param_stride[1] - case_param_pad[1]);
                *next++ = requantize(sum, case_requant_multiplier[filter], case_requant_shift[filter]);
            }
    return fwrite(out, 1, sizeof out, stdout) != sizeof out;
}
