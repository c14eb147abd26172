# Shared by the install scripts. `apt_install WHAT HOW_ELSEWHERE PACKAGE...` installs Debian's or Ubuntu's packages.
# Where it cannot, it prints what to install and exits 0: the tests that need them are then skipped,
# or fail with CI=true.

apt_install() {
    what=$1 elsewhere=$2
    shift 2
    as_root=""
    [ "$(id -u)" = 0 ] || as_root="sudo -n"
    if command -v apt-get >/dev/null && $as_root true 2>/dev/null; then
        echo "Installing $what with apt-get: $*" >&2
        apt="$as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300"
        # A stale list of packages is often good enough, so only the install decides.
        $apt update || true
        $apt install -y --no-install-recommends "$@" >/dev/null && return
    fi
    cat >&2 <<END
Some tests need $what, which could not be installed.
  Debian, Ubuntu:  sudo apt-get install $*
  Elsewhere:       $elsewhere
END
    exit 0
}
