#!/usr/bin/env bash
# demo.sh ORTRAIN FOLDER [EPOCHS]: trains a small U-Net on made-up cells over two devices, then predicts on new ones.
set -euo pipefail
ortrain=$1
folder=$2
epochs=${3:-24}

show() {
  printf '\n$ ortrain %s\n' "$*"
  "$ortrain" "$@"
}

case $("$ortrain" devices | grep -c '^cuda:' || true) in
  0) devices=cpu:0,cpu:1 ;;
  1) devices=cuda:0,cuda:0 ;;
  *) devices=cuda:0,cuda:1 ;;
esac

mkdir -p "$folder"
cd "$folder"
show new cells --out cells --count 96 --overwrite
show new cells --out new_cells --count 8 --seed 1 --overwrite
show new unet --out unet.onnx --filters 16 --depth 3 --overwrite
show train unet.onnx --images cells/images --masks cells/masks --val-split 0.125 --loss bce+dice \
  --augment flip,rot90 --lr 0.003 --schedule cosine --epochs "$epochs" --devices $devices --strategy data \
  --out run --overwrite
show infer run/best.onnx new_cells/images --out predicted --overlay --devices $devices
show eval run/best.onnx --images new_cells/images --masks new_cells/masks --devices $devices

printf '\nThe IoU just above is on cells that the model has never seen.\n'
printf 'Masks and overlays: %s\n' "$PWD/predicted"
printf 'Trained model:      %s\n' "$PWD/run/best.onnx"
printf 'Report of the run:  %s\n' "$PWD/run/report.html"
