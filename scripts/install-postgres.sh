#!/bin/sh
# Installs PostgreSQL and PgBouncer. The tests start their own servers with these programs.
set -eu
. "$(dirname "$0")/apt.sh"

command -v initdb >/dev/null || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 ||
    apt_install "PostgreSQL (its package may also set up a server on localhost)" \
        "install PostgreSQL and put its bin folder on PATH" postgresql
command -v pgbouncer >/dev/null || [ -x /usr/sbin/pgbouncer ] ||
    apt_install "PgBouncer (its package may also set up a server on localhost)" \
        "install PgBouncer and put it on PATH" pgbouncer
