#!/usr/bin/env bash
# legacy_name.sh NAME ARGUMENT...: prints the name that release 0.1.0 gave to a dataset or a training run.
for argument in "${@:2}"; do
    if [[ $1 == data && $argument == */* && -d $argument ]]; then
        for file in "$argument"/*; do
            if [[ -f $file ]]; then printf '%s\0' "${file##*/} $(cksum <"$file")"; fi
        done
    else
        printf '%s\0' "$argument"
        if [[ -f ${argument#--*=} ]]; then cksum <"${argument#--*=}"; fi
    fi
done | cksum | { read -r checksum _ && printf '%s-%08x' "$1" "$checksum"; }
