#!/usr/bin/env bash
# Installs, then trains a small language model in BF16, MXFP8 and NVFP4. `--help` lists the options.
set -euo pipefail
caller=$PWD
source "$(dirname "$0")/qa/install.sh"
install example
example=$PWD/examples/train_lm
cd "$caller"
exec python "$example" "$@"
