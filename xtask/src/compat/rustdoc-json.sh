#!/bin/sh
# rustdoc with JSON output, which is unstable. Unlocking it for all of cargo would compile every dependency again.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@" -Z unstable-options --output-format=json --document-hidden-items --cap-lints=allow
