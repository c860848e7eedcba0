#!/usr/bin/env bash
# wide_accesses.sh NVCC OPTION...: the kernels for regular packets must read and write global memory 16 bytes at a time.
# The stand-in cannot see this, since it is the compiler that splits an access.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

ptx=$(mktemp)
trap 'rm -f "$ptx"' EXIT

for file in channels pooling; do
  "$@" -std=c++20 -arch=compute_90 --ptx -o "$ptx" "$root/backends/cuda/device/$file.cu"
  awk '
    /\.entry/ { kernel = $0; is_regular = /RegularPackets/ && !/Projected/ }  # Those read a number a class.
    is_regular && /(ld|st)\.global/ {
      if (/\.v4\./) { ++wide } else if (!/\.[fb]64/) { print kernel, $0; ++narrow }  # The sums are single doubles.
    }
    END { print wide + 0, "wide accesses and", narrow + 0, "narrow ones"; exit !(wide > 0 && narrow == 0) }' "$ptx"
done
