// For devices that round float32 division and square root correctly when asked to.

#define exact_div(a, b) ((a) / (b))
#define exact_sqrt(x) sqrt(x)
