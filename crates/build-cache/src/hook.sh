# shellcheck shell=bash disable=SC2317
# Bash reads this, as BASH_ENV, before NVIDIA's entry point. Once that has defined its functions, and is about to run
# its subcommand, this wraps those that fetch and compile. Whatever is not recognised runs as it is.
[[ ${0##*/} == nvidia-driver ]] || return 0
unset BASH_ENV
_cache_tools=${BASH_SOURCE[0]%/*}

# Descriptor 3 is the entry point's lock.
_cache() {
    "$_cache_tools/ld.so" --library-path "$_cache_tools" "$_cache_tools/nvidia-validator" build-cache "$@" 3>&-
}

_cache_wrap() {
    eval "_stock$(declare -f "$1")"
}

# Asked at the first step that compiles or fetches, which a start over loaded modules never reaches.
_cache_has_modules() {
    [[ -v _cache_found ]] || if _cache find; then _cache_found=yes; else _cache_found=no; fi
    [[ $_cache_found == yes ]]
}

_cache_hook_start() {
    local step
    for step in _update_package_cache _resolve_kernel_version _install_prerequisites _create_driver_package \
        _cleanup_package_cache; do
        declare -F "$step" >/dev/null || continue
        _cache_wrap "$step"
        eval "$step() { _cache_has_modules || _stock$step \"\$@\"; }"
    done
    _cache_wrap _install_driver
    _install_driver() {
        if ! _cache_has_modules; then
            _stock_install_driver "$@"
            return
        fi
        # An image runs either the installer, for the modules alone, or its package, for user space too.
        (
            nvidia-installer() { :; }
            sh() { command sh "$@" --no-kernel-module; }
            _stock_install_driver "$@"
        )
        _cache unpack
    }
    _cache_wrap _mount_rootfs
    _mount_rootfs() {
        # Ubuntu's entry point goes on after a failed modprobe. The next start compiles.
        if [[ ${_cache_found-} == yes && ! -e /sys/module/nvidia_uvm ]]; then
            echo "the modules from the build cache did not load" >&2
            exit 1
        fi
        _stock_mount_rootfs "$@"
    }
}

_cache_hook_build() {
    _unload_driver() { :; }
    _unmount_rootfs() { :; }
    # The installer ignores this package and compiles again. With RDMA, this step also links MOFED's headers.
    [[ ${GPU_DIRECT_RDMA_ENABLED-} == true ]] || _create_driver_package() { :; }
    _cache_wrap _install_driver
    # Installers of all branches skip their test load for another kernel's name. With the slash, this is one to them.
    _install_driver() (
        nvidia-installer() { command nvidia-installer "$@" "--kernel-name=$KERNEL_VERSION/"; }
        sh() { command sh "$@" "--kernel-name=$KERNEL_VERSION/"; }
        _stock_install_driver "$@"
    )
    _load_driver() {
        trap - EXIT
        exit 0
    }
}

_cache_hook() {
    if [[ -v BUILD_CACHE_JOBS ]]; then
        declare -f | _cache begin-build "$0" "${command-}" || exit 0
        _cache_hook_build
    elif [[ ${command-} == init ]]; then
        if declare -f | _cache begin "$0"; then _cache_hook_start; fi
        (_cache attend &)
    fi
}

# shellcheck disable=SC2016 # That is the last line of the entry point, as it is written there.
trap 'if [[ $BASH_COMMAND == "\$command" ]]; then trap - DEBUG; _cache_hook; fi' DEBUG
