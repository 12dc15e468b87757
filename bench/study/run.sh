#!/usr/bin/env bash
# Runs the study, and writes its tables and report to results/study. Pass `gpu` for the GPU size.
# Stop it at any time; it goes on where it was.
set -euo pipefail
cd "$(dirname "$0")/../.."

case "${1:-cpu}" in
  cpu) size="" settings=("seeds=[0,1,2]" train.threads=1) time=15m ;;
  gpu) size="-gpu" settings=("seeds=[0,1,2]") time=2h ;;
  *) echo "usage: run.sh [cpu|gpu]" >&2 && exit 2 ;;
esac
out="results/study$size"

run() {
  local name=$1
  shift
  optlab run "$@" --out "$out/$name"
  optlab report "$out/$name" -o "$out/$name.csv"
}

# The full matrix, a search of the same suite, and how the two compare.
run_and_search() {
  local name=$1 suite="bench/study/$1$size.yaml"
  run "$name" "$suite"
  optlab search "$suite" --time "$2" --out "$out/$name-search" | tee "$out/$name-search.txt"
  python bench/study/check_search.py "$out/$name" "$out/$name-search" | tee -a "$out/$name-search.txt"
}

for name in language vision; do
  run_and_search "$name" "$time"
done
for name in precision memory compile; do
  run "$name" "$name$size" "${settings[@]}"
done
optlab report "$out"/{language,vision,precision,memory,compile} -o "$out/report.html"

if [ -z "$size" ]; then
  run_and_search axes 5m
fi
