#!/bin/sh
# Installs the browser that the tests open the HTML report in.
set -eu
. "$(dirname "$0")/apt.sh"

command -v "${CHROMIUM:-chromium}" >/dev/null ||
    apt_install "Chromium" "install Chromium or Chrome, and set CHROMIUM to its program" chromium
