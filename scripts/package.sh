#!/usr/bin/env bash
# Writes the wheel and the archive to dist/, from one build. Run by ./run package.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The compiler that ./run build takes, so that the two share their cache.
export CXX=${CXX:-c++}
export CMAKE_ARGS="-DORTRAIN_ALL_GPUS=ON -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache ${CMAKE_ARGS:-}"
python -m pip wheel . --no-deps --wheel-dir dist --config-settings build-dir=build-package

version=$(build-package/bin/ortrain --version)
name=${version/ /-}-linux-$(uname -m)
stage=build-package/archive
rm -rf "$stage"
for component in runtime development; do
  cmake --install build-package --prefix "$PWD/$stage/$name" --component "$component" --strip >/dev/null
done
tar --create --gzip --owner=0 --group=0 --directory "$stage" --file "$stage/$name.tar.gz" "$name"
mv "$stage/$name.tar.gz" dist/
ls -lh dist
