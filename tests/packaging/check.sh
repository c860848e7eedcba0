#!/usr/bin/env bash
# check.sh installed BUILD | archive | wheel | pip-git | fetch-content
# Installs ortrain one way into a scratch folder, then trains and predicts there. The git ways take the last commit.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
dependencies=$("$root/run" dependencies)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# Nothing below a folder may load a library from the checkout or the dependency folder.
stands_alone() {
  if find "$1" -type f \( -name '*ortrain.so' -o -name '_core*.so' -o -path '*/bin/ortrain' \) -exec env -i ldd {} + |
    grep -F -e "$dependencies" -e "$root" -e "not found"; then
    exit 1
  fi
}

trains_and_predicts() {
  env -i "$1" new cells --out cells --count 4 --side 32
  env -i "$1" new unet --out unet.onnx --filters 2 --depth 1
  env -i "$1" train unet.onnx --images cells/images --masks cells/masks --steps 2 --devices cpu:0,cpu:1 --out run
  env -i "$1" infer run/last.onnx cells/images --out predicted
  test -s predicted/cells_003.png
}

example_trains() {
  cmake -S "$root/examples/cpp" -B example -G Ninja -DCMAKE_BUILD_TYPE=Release "$@"
  cmake --build example --target squares --parallel "${ORTRAIN_JOBS:-$(nproc)}"
  env -i example/squares
}

tree_works() {
  mv "$1" "moved here"
  stands_alone "moved here"
  test -s "moved here/share/licenses/ortrain/NOTICES.txt"
  trains_and_predicts "moved here/bin/ortrain"
  example_trains -DCMAKE_PREFIX_PATH="$PWD/moved here"
}

pip_installs() {
  "${PYTHON:-python}" -m venv venv
  venv/bin/pip install --quiet "$1"
  stands_alone "$(echo venv/lib/python*/site-packages/ortrain)"
  trains_and_predicts venv/bin/ortrain
  cp "$root/tests/python/module_test.py" .
  env -i venv/bin/python -m unittest module_test
}

case $1 in
  installed)
    cmake --install "$2" --prefix "$PWD/installed" >/dev/null
    tree_works installed
    ;;
  archive)
    tar --extract --file "$(ls -t "$root"/dist/ortrain-*.tar.gz | head -1)"
    tree_works ortrain-*
    ;;
  wheel) pip_installs "$(ls -t "$root"/dist/ortrain-*.whl | head -1)" ;;
  pip-git) pip_installs "git+file://$root@$(git -C "$root" rev-parse HEAD)" ;;
  fetch-content) example_trains -DORTRAIN_GIT_URL="file://$root" -DORTRAIN_GIT_TAG="$(git -C "$root" rev-parse HEAD)" ;;
  *) exit 2 ;;
esac
echo "$1: works"
