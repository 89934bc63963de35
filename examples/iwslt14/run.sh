#!/usr/bin/env bash
exec bash "$(dirname "${BASH_SOURCE[0]}")/../workflow/launch.sh" iwslt14 "$@"
