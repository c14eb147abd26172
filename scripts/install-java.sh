#!/bin/sh
# Installs Java 25 and Maven, which fetch and run the Kafka and HBase servers of the tests.
set -eu
. "$(dirname "$0")/apt.sh"

required_version=25
installed_version=$(java -XshowSettings:properties -version 2>&1 | sed -n 's/^ *java.specification.version = \([0-9]*\).*/\1/p')

[ "${installed_version:-0}" -ge "$required_version" ] && command -v keytool >/dev/null ||
    apt_install "Java $required_version (in Debian 13 and Ubuntu 24.04 or later)" \
        "install a JDK $required_version, such as Eclipse Temurin, and put java and keytool on PATH" \
        "openjdk-$required_version-jre-headless"

command -v mvn >/dev/null || apt_install "Maven" "install Maven and put mvn on PATH" maven
