#!/bin/sh
# Usage: run.sh WORK_FOLDER [-DBUG]
set -eu
here=$(dirname "$0") work=$1
shift

tensorop golden "$here/suite.toml" -o "$work/goldens"
tensorop export "$work/goldens" --format hex --word-bits 32 -o "$work/memories"

rm -rf "$work/outputs"  # so that a simulation that writes nothing cannot pass on an old file
mkdir "$work/outputs"
for case in "$work"/memories/*; do
    iverilog "$@" -I "$case" -o "$case/simulation" "$here/testbench.v" "$here/neuron.v"
    (cd "$case" && vvp -n simulation "+out=../../outputs/$(basename "$case").hex")
done

tensorop validate cases "$work/goldens" --actual "$work/outputs"
