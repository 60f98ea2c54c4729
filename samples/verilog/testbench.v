// Drives neuron.v from one exported case, in that case's folder, and writes its outputs to +out=.
// Memories have 32-bit words, with the first of four elements in the lowest bits.
module testbench;
`ifndef VERILATOR_TIMING
    // Lets Verilator's lint run without --timing. A simulation needs the delays.
    /* verilator timing_off */
`endif
    `include "case.vh"
    localparam DEPTH = X_SHAPE_1, NEURONS = OUT_SHAPE_1;

    reg [31:0] xs[0:(X_SIZE + 3) / 4 - 1];
    reg [31:0] weights[0:(WEIGHTS_SIZE + 3) / 4 - 1];
    reg [31:0] biases[0:BIAS_SIZE - 1];
    reg [31:0] multipliers[0:REQUANT_COUNT - 1];
    reg [31:0] shifts[0:REQUANT_COUNT - 1];
    reg [31:0] outs[0:(OUT_SIZE + 3) / 4 - 1];

    reg clock = 0, start;
    reg [31:0] bias, multiplier;
    reg [5:0] shift;
    reg [7:0] x, weight;
    wire [7:0] out;
    neuron dut (
        clock, start, bias, x, weight, X_ZERO_POINT[7:0], OUT_ZERO_POINT[7:0], multiplier, shift, out
    );

    task tick;
        begin
            #1 clock = 1;
            #1 clock = 0;
        end
    endtask

    integer index, k, x_index, weight_index;
    reg [8 * 1024 - 1:0] path;
    initial begin
        $readmemh("x.hex", xs);
        $readmemh("weights.hex", weights);
        $readmemh("bias.hex", biases);
        $readmemh("requant_multiplier.hex", multipliers);
        $readmemh("requant_shift.hex", shifts);
        for (index = 0; index < OUT_SIZE; index = index + 1) begin
            start = 1;
            bias = biases[index % NEURONS];
            multiplier = multipliers[index % NEURONS];
            shift = shifts[index % NEURONS][5:0];
            tick;
            start = 0;
            for (k = 0; k < DEPTH; k = k + 1) begin
                x_index = index / NEURONS * DEPTH + k;
                weight_index = index % NEURONS * DEPTH + k;
                x = xs[x_index / 4][8 * (x_index % 4) +: 8];
                weight = weights[weight_index / 4][8 * (weight_index % 4) +: 8];
                tick;
            end
            outs[index / 4][8 * (index % 4) +: 8] = out;
        end
        if ($value$plusargs("out=%s", path)) $writememh(path, outs);
    end
endmodule
