#!/bin/sh
# Fuzzes one parser, from the repository root. Its corpus grows in DIR/TARGET, and an input that fails is kept in DIR.
#
# Usage: tests/fuzz/fuzz.sh PROGRAM DIR TARGET [LIBFUZZER_FLAG...]
set -eu

program=${1:?usage: tests/fuzz/fuzz.sh PROGRAM DIR TARGET [LIBFUZZER_FLAG...]} directory=$2 target=$3
shift 3
corpus=$directory/$target
mkdir -p "$corpus"

longest=256
case $target in
npy) longest=2048 && cp tests/data/*.npy "$corpus" ;;
npz) longest=8192 && cp tests/data/*.np[yz] tests/data/zip.pt "$corpus" ;;
csv) longest=1024 ;;
inflate) longest=8192 && cp tests/data/*.npy "$corpus" ;;
safetensors) longest=4096 && cp tests/data/types.safetensors tests/data/ours_*.safetensors "$corpus" ;;
esac
# A line of seeds.txt is a target and a seed, in which | stands for a newline.
awk -v target="$target" -v corpus="$corpus" \
    '$1 == target { sub(/^[a-z]+ /, ""); gsub(/\|/, "\n"); printf "%s", $0 >(corpus "/seed" NR) }' tests/fuzz/seeds.txt

if ! FUZZ_TARGET=$target "$program" -dict=tests/fuzz/words.dict -max_len=$longest -timeout=10 -rss_limit_mb=1024 \
    -malloc_limit_mb=128 -reload=0 -artifact_prefix="$corpus-" "$@" "$corpus" 2>"$corpus.log"; then
    tail -n 60 "$corpus.log"
    exit 1
fi
echo "$target: $(grep DONE "$corpus.log")"
