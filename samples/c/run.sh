#!/bin/sh
# Usage: run.sh WORK_FOLDER [-DBUG]
set -eu
here=$(dirname "$0") work=$1
shift

tensorop golden "$here/suite.toml" -o "$work/goldens"
tensorop export "$work/goldens" --format c --prefix case -o "$work/headers"

mkdir -p "$work/outputs"
for header in "$work"/headers/*.h; do
    gcc -std=c99 -O1 -Wall -Wextra "$@" -include "$header" "$here/conv2d.c" -o "$work/conv2d"
    "$work/conv2d" > "$work/outputs/$(basename "$header" .h).bin"
done

tensorop validate cases "$work/goldens" --actual "$work/outputs"
