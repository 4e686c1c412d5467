# shellcheck shell=bash
# Makes checkpoints for the tests. Each file is a minute newer than the one before, from 2020 on.

put() {
    local file now
    now=$(cat "$CLOCK" 2>/dev/null || echo 1577836800)
    for file; do
        [[ $file != */* ]] || [ -d "${file%/*}" ] || mkdir -p "${file%/*}"
        printf '{"x": "%0990d"}\n' 0 >"$file"
        touch -d "@$((now += 60))" "$file"
    done
    echo "$now" >"$CLOCK"
}

# Whole Hugging Face saves: hf DIR STEP...
hf() {
    local step
    for step in "${@:2}"; do
        put "$1/checkpoint-$step"/{model.safetensors,optimizer.pt,trainer_state.json}
    done
}

# Replaces a file's text and leaves its time: say FILE TEXT
say() {
    local time
    time=$(stat -c %Y "$1" 2>/dev/null || cat "$CLOCK")
    printf '%s\n' "$2" >"$1"
    touch -d "@$time" "$1"
}
