#!/bin/sh
# Comes before make in a build beside running jobs. The installer would start as many compilers as the node has cores.
PATH=$BUILD_CACHE_PATH
exec make "$@" "-j$BUILD_CACHE_JOBS"
