#!/usr/bin/env bash
# run_examples.sh BUILD: runs the README's `ortrain` commands, then the manual's first Python example on what they leave,
# and looks for every file that the manual links to. .ci/run runs the README's `./run` commands.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export PATH=$1/bin:$PATH PYTHONPATH=$1/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

grep '^ortrain ' "$root/README.md" >commands.sh
bash -ex commands.sh
test -s predicted/cells_000.png

rm -r unet.onnx predicted
awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' "$root/docs/python-and-cpp.md" | python -B -
test -s trained.onnx

for page in "$root"/README.md "$root"/docs/*.md; do
  # In a block of code, `](` is part of a lambda.
  for link in $(sed '/^```/,/^```/d' "$page" | grep -oP '\]\(\K[^)#]+' || true); do
    [[ -e $(dirname "$page")/$link ]] || { echo "$page links to $link, which is missing" && exit 1; }
  done
done
